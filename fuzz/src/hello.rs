//! The first line of a connection, and after it perhaps the result of a `describe`.

use std::collections::HashSet;

use bmahs_protocol::{DeviceId, Fields, Hello, MAX_OPERATIONS};

use crate::{discovery::check_published, samples};

pub fn run(input: &[u8]) -> bool {
    let mut lines = input.split(|byte| *byte == b'\n');
    let Some(Ok(hello)) = lines.next().map(Hello::parse) else { return false };
    check(&hello);
    if let Some(line) = lines.next()
        && let Ok(result) = serde_json::from_slice::<Fields>(line)
        && let Ok(newer) = hello.described(&result)
    {
        assert_eq!(newer.dialect, hello.dialect);
        check(&newer);
    }
    true
}

fn check(hello: &Hello) {
    let mut names = HashSet::new();
    assert!(hello.operations.len() <= MAX_OPERATIONS);
    for operation in hello.operations.iter() {
        assert!(names.insert(&operation.name));
        let mut args = HashSet::from(["agent", "token"]);
        assert!(operation.args.iter().all(|arg| args.insert(&arg.name)));
        let timeout = hello.security.confirmation(&operation.name);
        assert!(timeout.is_none_or(|timeout| (5..=300).contains(&timeout.as_secs())));
    }
    let line = hello.to_line(Fields::new());
    assert_eq!(line.find('\n'), Some(line.len() - 1));
    let again = Hello::parse(line.as_bytes()).unwrap();
    assert_eq!((again.id(), &again.security, &again.endpoints), (hello.id(), &hello.security, &hello.endpoints));
    assert_eq!(again.to_line(Fields::new()), line);

    let mut ours = hello.clone().dialect(hello.dialect);
    ours.identity.id = DeviceId::from_name(hello.id());
    check_published(&ours);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let described = r#"{"name":"Renamed","hint":"Be brief.","operations":[{"name":"on","args":["level"]}]}"#;
    samples::hellos().iter().map(|hello| (hello.to_line(Fields::new()) + described).into()).collect()
}
