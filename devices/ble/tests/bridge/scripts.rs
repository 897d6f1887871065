use bmahs_ble::PeripheralSettings;
use serde_json::json;

use super::*;

const COMMAND: Uuid = uuid16(0xbb01);
const REPLY: Uuid = uuid16(0xbb02);
const UNLISTED: Uuid = uuid16(0xbb03);

/// The script starts on line 17.
fn profile(script: &str) -> String {
    format!(
        "---
kind: ble-protocol
name: Board
match: [{{ service: bb00 }}]
library: |
  function framed(bytes) return bytes .. string.pack('<I2', crc('CRC-16/MODBUS', bytes)) end
operations:
  - name: run
    description: Runs.
    args:
      - {{ name: data, type: hex, default: '', description: Bytes. }}
      - {{ name: mode, type: u8, choices: {{ slow: 1, fast: 9 }}, default: slow, description: Mode. }}
      - {{ name: level, type: u8, scale: 2, default: 4, description: Level. }}
    writes: [bb01]
    receives: [bb02]
    script: |
      {}
---",
        script.replace('\n', "\n      ")
    )
}

/// It answers each write with its length, unless the write is `quiet`.
async fn board(script: &str, grant: Option<Grant>) -> Bench {
    let board = Peripheral::new(address(1), "Board")
        .advertised_service(uuid16(0xbb00))
        .characteristic(COMMAND, WRITE, &[])
        .characteristic(REPLY, NOTIFY, &[])
        .characteristic(UNLISTED, READ | WRITE, &hex::decode("00112233445566778899aabbccddeeff").unwrap())
        .on_write(|this, _, bytes| {
            if bytes != b"quiet" {
                this.set(REPLY, &[bytes.len() as u8]);
            }
            Ok(())
        });
    let profiles = [bmahs_ble::profile::parse(Path::new("board.md"), &profile(script)).unwrap()].into_iter().collect();
    let mut settings = Settings { profiles, ..Settings::default() };
    let key = "000102030405060708090a0b0c0d0e0f".parse().ok();
    settings.peripherals.insert(address(1), PeripheralSettings { key, ..Default::default() });
    if let Some(grant) = grant {
        settings.guard.writes.grant(address(1), grant);
    }
    Bench::new([board], settings).await
}

async fn run(script: &str, args: Value) -> (Result<Value, Failure>, Vec<String>) {
    let bench = board(script, Some(Grant::Whole)).await;
    (bench.call(&id(1), "run", args).await, written(&bench))
}

fn written(bench: &Bench) -> Vec<String> {
    bench.with(1, |it| it.writes.iter().map(|(_, bytes)| hex::encode(bytes)).collect())
}

#[tokio::test(start_paused = true)]
async fn checksums_and_ciphers_give_their_published_values() {
    let script = "write('bb01', framed('123456789'))
write('bb01', aes_encrypt(key, read('bb03')))
return { sha = hex(sha256('abc')):sub(1, 8), mac = hex(hmac_sha256('Jefe', 'what do ya want for nothing?')):sub(1, 8),
  back = hex(aes_decrypt(key, unhex('69c4e0d86a7b0430d8cdb78070b4c55a'))):sub(1, 8), crc = crc('crc-32/iso-hdlc', '123456789'),
  given = { args.mode, args.level, #random(5) } }";
    let (result, writes) = run(script, json!({"mode": "fast"})).await;
    // The catalogue's check values, FIPS 197 C.1, FIPS 180 B.1 and RFC 4231 case 2.
    assert_eq!(writes, ["313233343536373839374b", "69c4e0d86a7b0430d8cdb78070b4c55a"]);
    let expected = json!({
        "back": "00112233", "crc": 0xcbf4_3926u32, "given": [9, 4, 5], "mac": "5bdcc146", "sha": "ba7816bf", "confirmed": true,
    });
    assert_eq!(result.unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn an_upload_longer_than_any_write_arrives_in_order_with_every_acknowledgement() {
    let script = "local acknowledged = 0
for at = 1, #args.data, 20 do write('bb01', args.data:sub(at, at + 19)) end
for at = 1, #args.data, 20 do acknowledged = acknowledged + receive('bb02'):byte() end
keep('stored', acknowledged, 'B')";
    let data = hex::encode((0..2010).map(|number| number as u8).collect::<Vec<_>>());
    let (result, writes) = run(script, json!({ "data": data })).await;
    assert_eq!((writes.len(), writes.concat()), (101, data));
    assert_eq!(result.unwrap()["readings"]["stored"], json!({"value": 2010, "unit": "B"}));
}

#[tokio::test(start_paused = true)]
async fn an_exchange_does_not_take_an_earlier_notification_for_its_reply() {
    let script = "write('bb01', 'a') return { exchange('bb01', 'abc', 'bb02'):byte(), try_receive('bb02', 1) == nil }";
    assert_eq!(run(script, json!({})).await.0.unwrap()["value"], json!([3, true]));
}

#[tokio::test(start_paused = true)]
async fn a_script_does_not_start_without_every_grant_or_with_a_bad_argument() {
    let other = Grant::Only(vec![UNLISTED.into()]);
    for (grant, args, code, links) in [
        (None, json!({}), "denied", 0),
        (Some(other), json!({}), "denied", 1),
        (Some(Grant::Whole), json!({"level": 3}), "bad-arg", 0),
        (Some(Grant::Whole), json!({"data": "abc"}), "bad-arg", 0),
    ] {
        let bench = board("return 'ran'", grant).await;
        assert!(!bench.host(&id(1)).hello().operation("run").unwrap().read_only);
        let failure = bench.call(&id(1), "run", args).await.unwrap_err();
        assert_eq!((failure.code.name(), bench.with(1, |it| it.links)), (code, links));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_after_a_write_is_never_plain_and_nothing_is_repeated() {
    for (script, code, words, count) in [
        ("write('bb01', 'a')\nerror('oops')", "outcome-unknown", "line 18: oops", 1),
        ("exchange('bb01', 'quiet', 'bb02')", "outcome-unknown", "waiting for the reply", 1),
        ("write('bb01', 'a') sleep(100)", "outcome-unknown", "finishing", 1),
        ("write('bb01', 'a') refused('wrong code')", "device-error", "wrong code", 1),
        ("write('bb03', 'a')", "device-error", "not among the operation's `writes`", 0),
        ("write('bb01', ('a'):rep(513))", "device-error", "1 to 512 bytes", 0),
        ("receive('bb03')", "device-error", "not among the operation's `receives`", 0),
    ] {
        let (result, writes) = run(script, json!({})).await;
        let failure = result.unwrap_err();
        assert!(failure.code.name() == code && failure.message.contains(words), "{script}: {failure:?}");
        assert_eq!(writes.len(), count, "{script}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_script_sees_nothing_of_the_machine() {
    let script = "local names = {} for name in pairs(_ENV) do names[name] = 1 end
return { names = names, methods = { ('').find, ('').gsub, ('').dump, table.move }, repeated = (''):rep(1 << 62) .. ('a'):rep(2, '-') }";
    let result = run(script, json!({})).await.0.unwrap();
    let names: Vec<_> = result["names"].as_object().unwrap().keys().map(String::as_str).collect();
    let expected = "aes_decrypt aes_encrypt args assert crc discard elapsed error exchange framed has hex hmac_sha256 ipairs \
        keep key local_time math now pairs progress random read readings receive refused require select sha256 sleep \
        string table tonumber tostring try_receive type unhex write";
    assert_eq!((&*names.join(" "), &result["methods"], &result["repeated"]), (expected, &json!([]), &json!("a-a")));
}

#[tokio::test(start_paused = true)]
async fn a_script_is_stopped_at_its_limits() {
    for (script, words) in [
        ("while true do end", "50 million instructions"),
        ("local text = 'x' while true do text = text .. text end", "16 MiB"),
        ("local list = {} while true do list[#list + 1] = ('x'):rep(9999) end", "16 MiB"),
        ("local function deep() return 1 + deep() end deep()", "script failed"),
        ("local ring = {} ring.next = ring return ring", "nested too deeply"),
        ("return ('x'):rep(70000)", "too large"),
        ("return { raw = '\\xff' }", "use hex()"),
        ("crc('CRC-7', '')", "CRC-16/MODBUS"),
    ] {
        let failure = run(script, json!({})).await.0.unwrap_err();
        assert!(failure.message.contains(words), "{script}: {failure:?}");
    }
}

#[tokio::test]
async fn a_cancelled_script_writes_no_more() {
    let script = "if args.mode == 9 then return end write('bb01', 'a') for _ = 1, 4e7 do end write('bb01', 'b')";
    let bench = board(script, Some(Grant::Whole)).await;
    let (host, context, args) =
        (bench.host(&id(1)), Context::new("test", Duration::from_secs(600)), Default::default());
    let cancel = context.cancel.clone();
    let stop = async {
        while written(&bench).is_empty() {
            tokio::task::yield_now().await;
        }
        cancel.cancel();
    };
    let (reply, ()) = tokio::join!(host.call("run", &args, None, context), stop);
    assert_eq!(reply.outcome.unwrap_err().code.name(), "outcome-unknown");
    // The peripheral is free again.
    bench.call(&id(1), "run", json!({"mode": "fast"})).await.unwrap();
    assert_eq!(written(&bench), ["61"]);
}

#[test]
fn a_script_that_does_not_compile_is_refused_with_its_line() {
    let error = bmahs_ble::profile::parse(Path::new("board.md"), &profile("local a = 1\nlocal b = = 2")).unwrap_err();
    assert!(error.to_string().starts_with("board.md:18: unexpected symbol"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn the_key_reaches_no_result_error_or_reading() {
    let spellings = [
        "key",
        "hex(key)",
        "hex(key):upper()",
        "hex(key:reverse())",
        "hex('\\1' .. key .. '\\2')",
        "string.format(('%02X:'):rep(16), key:byte(1, -1))",
        "string.format(('0x%x, '):rep(16), key:byte(1, -1))",
        "table.concat({ key:byte(1, -1) }, ', ')",
        "'AAECAwQFBgcICQoLDA0ODw=='",
    ];
    let routes = [
        "return { said = TEXT }",
        "return { { [TEXT] = 1 } }",
        "error(TEXT)",
        "write('bb01', 'x') error(('.'):rep(270) .. TEXT)",
        "refused(('.'):rep(180) .. TEXT)",
        "keep('said', TEXT)",
        "keep('said', 1, TEXT)",
        "write(TEXT, 'x')",
    ];
    for spelling in spellings {
        for route in routes {
            let script = route.replace("TEXT", spelling);
            let said = match run(&script, json!({})).await.0 {
                Ok(result) => result.to_string(),
                Err(failure) => failure.message,
            };
            assert!(
                ["0102", "AAEC", "\u{1}\u{2}", "u0002"].iter().all(|part| !said.contains(part)),
                "{script}: {said}"
            );
            // Lua ends an error's message at this key's first byte, which is zero.
            assert!(said.contains("[hidden]") || (spelling == "key" && route.contains("error")), "{script}: {said}");
        }
    }
    let (result, _) = run("return { bytes = { key:byte(1, -1) }, other = hex(key:sub(1, 4)) }", json!({})).await;
    assert_eq!(result.unwrap(), json!({"bytes": "[hidden]", "other": "00010203"}));
}
