//! One line of a control connection, read by each side in each envelope.

use bmahs_protocol::{Code, Envelope, Event, Failure, Incoming, Reply, ReplyTo, Request, RequestId, Token, fields};
use serde_json::Value;

const ENVELOPES: [Envelope; 2] = [Envelope::Flat, Envelope::JsonRpc];

pub fn run(input: &[u8]) -> bool {
    let mut is_accepted = false;
    for envelope in ENVELOPES {
        is_accepted |= from_device(envelope, input);
        is_accepted |= from_client(envelope, input);
    }
    is_accepted
}

fn from_device(envelope: Envelope, line: &[u8]) -> bool {
    match Incoming::parse(envelope, line) {
        Ok(Incoming::Reply(to, Ok(reply))) => {
            let message: Value = serde_json::from_slice(line).unwrap();
            let (claims_success, id) = match &to {
                ReplyTo::Id(id) => {
                    (message["error"].is_null() && message["result"].is_object(), RequestId::JsonRpc((*id).into()))
                }
                ReplyTo::Action(action) => (message["ok"] == true, RequestId::Flat(action.clone())),
                ReplyTo::Unnamed => (false, RequestId::unknown(envelope)),
            };
            assert_eq!(reply.outcome.is_ok(), claims_success);
            assert!(!reply.outcome.as_ref().unwrap_or_else(|failure| &failure.extra).contains_key("token"));
            assert_eq!(read_back(envelope, &reply.clone().to_line(&id)), Incoming::Reply(to, Ok(reply)));
        }
        Ok(Incoming::Event(event)) => assert_eq!(read_back(envelope, &event.to_line()), Incoming::Event(event)),
        _ => return false,
    }
    true
}

/// Checks that whatever is asked, a refusal of it never reads as a success.
fn from_client(envelope: Envelope, line: &[u8]) -> bool {
    let (id, request) = Request::parse(envelope, line);
    let extra = request.as_ref().map(|request| request.args.clone()).unwrap_or_default();
    assert!(!extra.contains_key("agent") && !extra.contains_key("token"));
    let refusal = Reply::new(Err(Failure { extra: extra.into(), ..Failure::bad_arg("No.") }));
    match read_back(envelope, &refusal.to_line(&id)) {
        Incoming::Reply(_, reply) => assert_eq!(reply.unwrap().outcome.unwrap_err().code, Code::BadArg),
        other => assert_eq!(other, Incoming::Other),
    }
    request.is_ok()
}

fn read_back(envelope: Envelope, line: &str) -> Incoming {
    assert_eq!(line.find('\n'), Some(line.len() - 1));
    Incoming::parse(envelope, line.as_bytes()).unwrap()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let token = Token::new("0123456789abcdef");
    let outcomes = [Ok(fields! { "level": 1.5 }), Err(Failure::new(Code::Occupied, "Held.").with("holder", "hub"))];
    let mut seeds = vec![Event::new("ring", fields! { "rings": [1] }).to_line().into()];
    for (envelope, id) in ENVELOPES.into_iter().zip([RequestId::Flat("on".into()), RequestId::JsonRpc(7.into())]) {
        seeds.push(bmahs_protocol::common::occupy(60).to_line(envelope, 7, "hub", Some(&token)).unwrap());
        seeds.extend(outcomes.clone().map(|outcome| Reply { outcome, token: Some(token.clone()) }.to_line(&id).into()));
    }
    seeds
}
