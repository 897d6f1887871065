//! The form of every refusal that the check has met.

use bmahs_protocol::{Code, Envelope, Fields};

use crate::{
    answer::Answer,
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*},
};

points! {
    12 Must ERROR_FIELDS "Give an error an integer `code`, a `message` that explains, and `data` with `bmahs_code` and \
        `retryable` (flat dialects: `code` and `error`)."
    12 Must ERROR_NUMBER "Give each error a JSON-RPC `code` and a `bmahs_code` that belong together."
    12 Must RETRYABLE "Set `retryable` to true for `occupied`, `offline` and `busy`, and otherwise to false, except \
        where a confirmation timed out."
    12 Should FLAT_RETRYABLE "In the flat dialects too, give every refusal `retryable`."
    12 Should KNOWN_CODE "Use the protocol's own error codes."
    12 Must NO_INTERNALS "Keep stack traces, exceptions and file paths out of errors."
}

const INTERNALS: [&str; 14] = [
    "Traceback (",
    "Exception:",
    "TypeError",
    "KeyError",
    "panicked at",
    "Backtrace:",
    ".py\", line",
    ".rs:",
    ".cpp:",
    ".js:",
    ".java:",
    "/home/",
    "/usr/",
    "C:\\\\",
];

pub fn review(probe: &Probe) {
    let is_flat = probe.dialect().envelope() == Envelope::Flat;
    let (other, why) = match is_flat {
        true => (ERROR_NUMBER, "The flat dialects have no numbers."),
        false => (FLAT_RETRYABLE, "It speaks JSON-RPC."),
    };
    probe.skip(&[other], Miss::exempt(why));
    for answer in &probe.history.lock().answers {
        if let (Ok(message), Some(code)) = (&answer.message, answer.code()) {
            judge(probe, answer, message, &Code::from_name(&code));
        }
    }
}

fn judge(probe: &Probe, answer: &Answer, message: &Fields, code: &Code) {
    let (said, error, place) = (&answer.said, message.at("error"), format!("a refusal as `{code}`"));
    let is_known = !matches!(code, Code::Other(_) | Code::OutcomeUnknown);
    let explains = |text: &str| -> Judged {
        ensure!(!text.trim().eq_ignore_ascii_case(code.name()), "The text of {place} only repeats the code.");
        Ok(())
    };
    if answer.envelope == Envelope::Flat {
        probe.judge(ERROR_FIELDS, said, || {
            message.expect(&place, &[("code", Text), ("error", Text)])?;
            explains(message.text("error"))
        });
        probe.judge(FLAT_RETRYABLE, said, || message.expect(&place, &[("retryable", Flag)]));
    } else {
        probe.judge(ERROR_FIELDS, said, || {
            ensure!(error.at("code").is_i64(), "In {place}, `code` is not an integer.");
            error.expect(&place, &[("message", Text), ("data", Object)])?;
            error.at("data").expect(&place, &[("bmahs_code", Text), ("retryable", Flag)])?;
            explains(error.text("message"))
        });
        if is_known {
            probe.judge(ERROR_NUMBER, said, || {
                // The specification names both numbers for a bad argument.
                let is_other_name = *code == Code::BadArg && error.at("code") == Code::BadState.number();
                let (given, right) = (error.at("code"), code.number());
                ensure!(
                    given == right || is_other_name,
                    "`{code}` came with {given}, not {right}. If {given} is what was meant, change `bmahs_code` instead."
                );
                Ok(())
            });
        }
    }
    let retryable = answer.details().and_then(|details| details.at("retryable").as_bool());
    // A denial is judged with its confirmation.
    if let Some(retryable) = retryable.filter(|_| is_known && *code != Code::Denied) {
        probe.judge(RETRYABLE, said, || {
            let right = matches!(code, Code::Occupied | Code::Offline | Code::Busy);
            ensure!(retryable == right, "`{code}` came with `retryable`: {retryable}.");
            Ok(())
        });
    }
    probe.judge(KNOWN_CODE, said, || {
        ensure!(is_known, "`{code}` is not one of the protocol's codes.");
        Ok(())
    });
    probe.judge(NO_INTERNALS, said, || {
        let text = serde_json::to_string(message).unwrap_or_default();
        let found = INTERNALS.into_iter().find(|mark| text.contains(mark));
        ensure!(found.is_none(), "The text of {place} holds \"{}\".", found.unwrap_or_default());
        Ok(())
    });
}
