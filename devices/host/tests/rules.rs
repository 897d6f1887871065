//! What the host does for a device, by a clock that the tests move.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::{
    Arg, Call, Code, Context, Device, Failure, Fields, Hello, Host, Operation, Outcome, async_trait, fields,
    protocol::{Reply, Token},
};
use tokio::time::sleep;

/// `open` asks a person, who says `answer` after `seconds`.
struct Gate(Arc<AtomicU32>);

#[async_trait]
impl Device for Gate {
    fn hello(&self) -> Hello {
        let open =
            Operation::new("open", "Opens.").arg(Arg::int("seconds", "Delay.")).arg(Arg::bool("answer", "Answer."));
        let plain = ["jam", "crash", "close"].map(|name| Operation::new(name, "Does it."));
        let status = Operation::new("status", "Reads.").read_only();
        Hello::new("gate", "gate", "Gate", "A gate.")
            .exclusive()
            .confirm("open")
            .operations(plain)
            .operations([open, status])
    }

    async fn confirm(&self, call: &Call, _: &Context) -> bool {
        sleep(Duration::from_secs(call.get("seconds").unwrap())).await;
        call.get("answer").unwrap()
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        match call.action() {
            "jam" => return Err(Failure::new(Code::Busy, "Jammed.")),
            "crash" => panic!("at /secret/path"),
            "open" => {
                self.0.fetch_add(1, Relaxed);
            }
            _ => {}
        }
        Ok(Fields::new())
    }
}

fn gate() -> (Arc<Host>, Arc<AtomicU32>) {
    let openings = Arc::new(AtomicU32::new(0));
    (Host::new(Gate(openings.clone())), openings)
}

async fn call(host: &Host, agent: &str, action: &str, args: Fields, token: Option<&Token>) -> Reply {
    host.call(action, &args, token, Context::new(agent, Duration::from_secs(30))).await
}

#[tokio::test(start_paused = true)]
async fn a_first_control_that_fails_leaves_the_device_free() {
    let (host, _) = gate();
    let cases =
        [("open", Code::BadArg), ("fly", Code::UnknownAction), ("jam", Code::Busy), ("crash", Code::InternalError)];
    for (action, code) in cases {
        let Reply { outcome, token } = call(&host, "a", action, fields! {}, None).await;
        let failure = outcome.unwrap_err();
        assert!(!failure.message.contains("secret"));
        assert_eq!((failure.code, token, host.hello().status.holder), (code, None, None));
    }
}

#[tokio::test(start_paused = true)]
async fn an_expiry_is_made_known_unasked_and_reads_do_not_put_it_off() {
    let (host, _) = gate();
    let token = call(&host, "a", "close", fields! {}, None).await.token;
    let mut changes = host.changes();
    sleep(Duration::from_secs(59)).await;
    assert!(call(&host, "b", "status", fields! {}, None).await.outcome.is_ok());
    assert_eq!(call(&host, "b", "close", fields! {}, None).await.outcome.unwrap_err().code, Code::Occupied);
    tokio::time::timeout(Duration::from_secs(2), changes.changed()).await.unwrap().unwrap();
    assert_eq!(
        call(&host, "a", "close", fields! {}, token.as_ref()).await.outcome.unwrap_err().code,
        Code::Unauthorized
    );
}

#[tokio::test(start_paused = true)]
async fn only_a_timely_yes_under_a_live_lease_confirms() {
    let (host, openings) = gate();
    let open = async |seconds: u32, answer: bool, token: Option<&Token>| {
        let reply = call(&host, "a", "open", fields! { "seconds": seconds, "answer": answer }, token).await;
        reply.outcome.err().map(|failure| (failure.code, failure.retryable))
    };
    assert_eq!(open(1, false, None).await, Some((Code::Denied, false)));
    assert_eq!(open(31, true, None).await, Some((Code::Denied, true)));
    let token = call(&host, "a", "occupy", fields! { "ttl": 10 }, None).await.token;
    assert_eq!(open(11, true, token.as_ref()).await, Some((Code::Unauthorized, false)));
    assert_eq!(openings.load(Relaxed), 0);
    assert_eq!(open(29, true, None).await, None);
    assert_eq!(openings.load(Relaxed), 1);
}
