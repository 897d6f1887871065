//! The form of every refusal that the check has met.

use bmahs_protocol::{Code, Envelope, Fields};

use crate::{
    exchange::Exchange,
    json::{
        JsonType::{Bool, Object, Text},
        ReadFields,
    },
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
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

const SIGNS_OF_INTERNALS: [&str; 14] = [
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
    match probe.dialect().envelope() {
        Envelope::Flat => probe.skip(&[ERROR_NUMBER], NotPassed::not_applicable("The flat dialects have no numbers.")),
        Envelope::JsonRpc => probe.skip(&[FLAT_RETRYABLE], NotPassed::not_applicable("It speaks JSON-RPC.")),
    }
    for exchange in &probe.history.lock().exchanges {
        if let Ok(reply) = &exchange.reply
            && let Some(code) = exchange.code()
        {
            judge(probe, exchange, reply, &Code::from_name(&code));
        }
    }
}

fn judge(probe: &Probe, exchange: &Exchange, reply: &Fields, code: &Code) {
    let transcript = &exchange.transcript;
    let error = reply.at("error");
    let place = format!("a refusal as `{code}`");
    let is_known = !matches!(code, Code::Other(_) | Code::OutcomeUnknown);
    let expect_explanation = |text: &str| -> CheckResult {
        ensure!(!text.trim().eq_ignore_ascii_case(code.name()), "The text of {place} only repeats the code.");
        Ok(())
    };
    if exchange.envelope == Envelope::Flat {
        probe.judge(ERROR_FIELDS, transcript, || {
            reply.expect(&place, &[("code", Text), ("error", Text)])?;
            expect_explanation(reply.text("error"))
        });
        probe.judge(FLAT_RETRYABLE, transcript, || reply.expect(&place, &[("retryable", Bool)]));
    } else {
        probe.judge(ERROR_FIELDS, transcript, || {
            ensure!(error.at("code").is_i64(), "In {place}, `code` is not an integer.");
            error.expect(&place, &[("message", Text), ("data", Object)])?;
            error.at("data").expect(&place, &[("bmahs_code", Text), ("retryable", Bool)])?;
            expect_explanation(error.text("message"))
        });
        if is_known {
            probe.judge(ERROR_NUMBER, transcript, || {
                let given = error.at("code");
                let expected = code.number();
                // The specification names both numbers for a bad argument.
                let is_other_number = *code == Code::BadArg && given == Code::BadState.number();
                ensure!(
                    given == expected || is_other_number,
                    "`{code}` came with {given}, not {expected}. If {given} is what was meant, \
                     change `bmahs_code` instead."
                );
                Ok(())
            });
        }
    }
    let retryable = exchange.details().and_then(|details| details.at("retryable").as_bool());
    // A denial is judged with its confirmation.
    if is_known
        && *code != Code::Denied
        && let Some(retryable) = retryable
    {
        probe.judge(RETRYABLE, transcript, || {
            let expected = matches!(code, Code::Occupied | Code::Offline | Code::Busy);
            ensure!(retryable == expected, "`{code}` came with `retryable`: {retryable}.");
            Ok(())
        });
    }
    probe.judge(KNOWN_CODE, transcript, || {
        ensure!(is_known, "`{code}` is not one of the protocol's codes.");
        Ok(())
    });
    probe.judge(NO_INTERNALS, transcript, || {
        let text = serde_json::to_string(reply).unwrap_or_default();
        for sign in SIGNS_OF_INTERNALS {
            ensure!(!text.contains(sign), "The text of {place} holds \"{sign}\".");
        }
        Ok(())
    });
}
