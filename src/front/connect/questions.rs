//! The gateway's questions that the client has not answered yet.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::Value;

use crate::front::mcp::wire::{ASKER_KEY, CANCELLED};

/// Holds each open question under the id by which the client knows it.
#[derive(Default)]
pub(super) struct OpenQuestions(Mutex<HashMap<Value, Asker>>);

struct Asker {
    /// This is the id of the call that waits for the answer. It is null if the gateway is too old to say.
    request: Value,
    is_unsent: bool,
}

/// The questions that a call left open when it ended.
pub(super) struct LeftOpen {
    pub ids: Vec<Value>,
    /// The call cannot have sent anything without an answer to one of them.
    pub is_unsent: bool,
}

impl OpenQuestions {
    /// Takes note of a message to the client, if that puts a question or withdraws one.
    pub fn observe(&self, message: &Value) {
        let params = &message["params"];
        if message["method"] == CANCELLED {
            self.close(&params["requestId"]);
        } else if let Some(id) = message.get("id") {
            let asker = &params["_meta"][ASKER_KEY];
            let asker = Asker { request: asker["request"].clone(), is_unsent: asker["unsent"] == true };
            self.0.lock().insert(id.clone(), asker);
        }
    }

    /// Closes a question, and returns true if it was open.
    pub fn close(&self, id: &Value) -> bool {
        self.0.lock().remove(id).is_some()
    }

    /// Closes the questions of a call, so that no answer to them is passed on.
    pub fn close_all_of(&self, request: &Value) -> LeftOpen {
        let mut left_open = LeftOpen { ids: Vec::new(), is_unsent: false };
        for (id, asker) in self.0.lock().extract_if(|_, asker| asker.request == *request) {
            left_open.ids.push(id);
            left_open.is_unsent |= asker.is_unsent;
        }
        left_open
    }
}
