//! A radio with what the operator has said of it.

use std::sync::Arc;

use super::Radio;

#[derive(Clone)]
pub struct NamedRadio {
    pub radio: Arc<dyn Radio>,
    pub label: RadioLabel,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RadioLabel {
    /// This stays the same across restarts and changes of name. Bonds are stored under it.
    pub key: String,
    pub name: String,
    pub room: Option<String>,
    /// Nobody has asked for this radio. If there are others, it is not missed until it has worked once.
    pub is_optional: bool,
}

impl NamedRadio {
    pub fn new(name: &str, radio: Arc<dyn Radio>) -> Self {
        Self {
            radio,
            label: RadioLabel { key: name.to_owned(), name: name.to_owned(), room: None, is_optional: false },
        }
    }

    /// Stands for the adapter that this machine may or may not have.
    pub fn adapter(radio: Arc<dyn Radio>) -> Self {
        let mut adapter = Self::new("adapter", radio);
        adapter.label.is_optional = true;
        adapter
    }
}
