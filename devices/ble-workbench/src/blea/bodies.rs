//! The keys that are particular to each operation's result.

use bmahs_protocol::{Fields, fields};
use serde_json::{Value, json};

use super::{bytes, put_decoded, put_failure, tally};
use crate::results::{
    Attribute, CharacteristicOutline, Data, Exchange, Inspection, Label, Mtu, Observation, Outline, Pairing, Probe,
    Read, Subscribed, Totals, Written,
};

/// A body is what one of BLEA's commands finds.
pub trait Body {
    /// Returns the name of the command.
    fn operation(&self) -> &'static str;
    /// Writes the keys that only this command's result has.
    fn to_fields(&self) -> Fields;
}

impl Body for Inspection {
    fn operation(&self) -> &'static str {
        "inspect"
    }

    fn to_fields(&self) -> Fields {
        let mut body = fields! { "profile_summary": summary(self.table.totals), "profile": profile(&self.table) };
        if let Some(mtu) = &self.mtu {
            body.extend(mtu.to_fields());
        }
        body
    }
}

impl Body for Mtu {
    fn operation(&self) -> &'static str {
        "mtu"
    }

    fn to_fields(&self) -> Fields {
        fields! { "mtu": self.mtu, "max_write_without_response": self.longest_command }
    }
}

impl Body for Read {
    fn operation(&self) -> &'static str {
        "read"
    }

    fn to_fields(&self) -> Fields {
        let mut body = fields! { "characteristic": self.characteristic };
        if let Some(descriptor) = self.descriptor {
            body.insert("descriptor".into(), json!(descriptor));
        }
        put_data(&mut body, "data", &self.data);
        body
    }
}

impl Body for Probe {
    fn operation(&self) -> &'static str {
        "probe"
    }

    fn to_fields(&self) -> Fields {
        let mut reads = Vec::new();
        for (label, outcome) in &self.reads {
            let mut read = fields! { "ok": outcome.is_ok(), "characteristic": label.characteristic };
            put_selector(&mut read, label);
            match outcome {
                Ok(data) => put_data(&mut read, "data", data),
                Err(problem) => read.extend(fields! { "error": problem }),
            }
            reads.push(read);
        }
        let reasons = tally(self.reads.iter().filter_map(|(_, outcome)| Some(outcome.as_ref().err()?.reason())));
        let failures: usize = reasons.values().sum();
        let end = self.offset + reads.len();
        let remaining = self.totals.readable.saturating_sub(end);
        let next = (remaining > 0).then_some(end);
        let mut body = fields! {
            "status": match (remaining, failures) {
                (0, 0) => "complete",
                (0, _) => "complete_with_failures",
                (_, 0) => "more",
                (_, _) => "more_with_failures",
            },
            "profile_summary": summary(self.totals),
            "profile_included": self.table.is_some(),
            "read_page": {
                "offset": self.offset,
                "limit": self.limit,
                "attempted_count": reads.len(),
                "success_count": reads.len() - failures,
                "failure_count": failures,
                "remaining_count": remaining,
                "next_offset": next,
                "has_more": remaining > 0,
                "has_failures": failures > 0,
                "failure_reasons": reasons,
            },
            "next_read_offset": next,
            "reads": reads,
        };
        if let Some(table) = &self.table {
            body.insert("profile".into(), profile(table).into());
        }
        body
    }
}

impl Body for Written {
    fn operation(&self) -> &'static str {
        "write"
    }

    fn to_fields(&self) -> Fields {
        let mut body = fields! { "characteristic": self.characteristic };
        if let Some(descriptor) = self.descriptor {
            body.insert("descriptor".into(), json!(descriptor));
        }
        put_written(&mut body, self);
        body
    }
}

impl Body for Subscribed {
    fn operation(&self) -> &'static str {
        "subscribe"
    }

    fn to_fields(&self) -> Fields {
        fields! { "characteristic": self.characteristic }
    }
}

impl Body for Observation {
    fn operation(&self) -> &'static str {
        "observe"
    }

    fn to_fields(&self) -> Fields {
        let mut subscriptions = Vec::new();
        for (label, outcome) in &self.subscriptions {
            let mut subscription = fields! { "characteristic": label.characteristic, "ok": outcome.is_ok() };
            put_selector(&mut subscription, label);
            if let Err(problem) = outcome {
                subscription.insert("error".into(), json!(problem));
            }
            subscriptions.push(subscription);
        }
        let reasons =
            tally(self.subscriptions.iter().filter_map(|(_, outcome)| Some(outcome.as_ref().err()?.reason())));
        let failures: usize = reasons.values().sum();
        let attempts = subscriptions.len();
        fields! {
            "status": match (attempts, failures) {
                (0, _) => "no_subscribable_characteristics",
                (_, 0) => "complete",
                (_, _) => "complete_with_failures",
            },
            "profile_summary": summary(self.totals),
            "selection": {
                "mode": if self.is_auto { "auto" } else { "explicit" },
                "candidate_count": self.totals.subscribable,
                "requested_count": attempts,
                "selected_count": self.selected,
            },
            "subscription_summary": {
                "attempted_count": attempts,
                "success_count": attempts - failures,
                "failure_count": failures,
                "failure_reasons": reasons,
            },
            "subscriptions": subscriptions,
        }
    }
}

impl Body for Exchange {
    fn operation(&self) -> &'static str {
        "exchange"
    }

    fn to_fields(&self) -> Fields {
        let mut body = fields! {
            "write_characteristic": self.written.characteristic,
            "notify_characteristic": self.notify_characteristic,
        };
        put_written(&mut body, &self.written);
        body
    }
}

impl Body for Pairing {
    fn operation(&self) -> &'static str {
        if self.is_pair { "pair" } else { "unpair" }
    }

    fn to_fields(&self) -> Fields {
        let mut body = fields! { "changed": self.changed, "scan_timeout_seconds": self.search_timeout.as_secs_f64() };
        if self.is_pair {
            body.insert("pairing".into(), Value::Null);
        }
        body
    }
}

/// Writes a GATT table, which BLEA calls a profile.
pub fn profile(table: &Outline) -> Fields {
    let mut services = Vec::new();
    for service in &table.services {
        let mut written = attribute(&service.attribute);
        written.insert("characteristics".into(), service.characteristics.iter().map(characteristic).collect());
        services.push(written);
    }
    let mut profile = summary(table.totals);
    profile.insert("services".into(), services.into());
    profile
}

fn characteristic(characteristic: &CharacteristicOutline) -> Fields {
    let mut descriptors = Vec::new();
    for descriptor in &characteristic.descriptors {
        let mut written = attribute(&descriptor.attribute);
        if let Some(value) = &descriptor.value {
            written.insert("value".into(), bytes(value));
        }
        descriptors.push(written);
    }
    let mut written = attribute(&characteristic.attribute);
    written.extend(fields! { "properties": characteristic.properties, "descriptors": descriptors });
    if let Some(selector) = characteristic.selector {
        written.insert("selector".into(), json!(selector));
    }
    written
}

fn attribute(attribute: &Attribute) -> Fields {
    fields! {
        "uuid": attribute.uuid,
        "uuid_namespace": if attribute.is_standard() { "bluetooth-base" } else { "custom" },
        "handle": attribute.handle,
        "description": attribute.description,
    }
}

fn summary(totals: Totals) -> Fields {
    fields! {
        "service_count": totals.services,
        "characteristic_count": totals.characteristics,
        "readable_characteristic_count": totals.readable,
        "writable_characteristic_count": totals.writable,
        "subscribable_characteristic_count": totals.subscribable,
    }
}

fn put_selector(item: &mut Fields, label: &Label) {
    if let Some(selector) = label.selector {
        item.insert("selector".into(), json!(selector));
    }
}

fn put_data(item: &mut Fields, key: &str, data: &Data) {
    item.insert(key.into(), bytes(&data.bytes));
    put_decoded(item, data.decoded.as_ref());
}

fn put_written(body: &mut Fields, written: &Written) {
    body.extend(fields! { "written": bytes(&written.bytes), "response": written.response, "read_back": null });
    match &written.read_back {
        Some(Ok(data)) => put_data(body, "read_back", data),
        Some(Err(problem)) => put_failure(body, problem),
        None => {}
    }
}
