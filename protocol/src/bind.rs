//! Checking arguments against an operation.

use std::{
    cmp::Ordering,
    collections::{HashMap, HashSet},
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Number, Value};

use crate::{Arg, Failure, Fields, Kind, Operation, operation::RESERVED};

/// An action with arguments that fit its declaration. Only binding makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    action: String,
    args: Fields,
}

/// A change to an argument that lost nothing, such as `"80"` to `80`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Repair {
    pub arg: String,
    pub from: Value,
    pub to: Value,
    pub note: &'static str,
}

impl Call {
    /// A call of an action with no arguments, such as `who`, that needs no declaration to be checked.
    pub(crate) fn bare(action: &str) -> Self {
        Self { action: action.to_owned(), args: Fields::new() }
    }

    pub(crate) fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.args.insert(key.to_owned(), value.into());
        self
    }

    pub fn action(&self) -> &str {
        &self.action
    }

    pub fn args(&self) -> &Fields {
        &self.args
    }

    /// A required argument, as any type that can hold it.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T, Failure> {
        self.optional(name)?.ok_or_else(|| Failure::bad_arg(format!("`{name}` is required.")))
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        let read = |value| T::deserialize(value).map_err(|_| Failure::bad_arg(format!("`{name}` is out of range.")));
        self.args.get(name).map(read).transpose()
    }
}

impl Operation {
    /// Checks arguments as they are.
    pub fn bind(&self, args: &Fields) -> Result<Call, Failure> {
        self.bind_with(args, None)
    }

    /// Checks arguments, making repairs that lose nothing and listing them in `repairs`, if that is given.
    pub fn bind_with(&self, args: &Fields, mut repairs: Option<&mut Vec<Repair>>) -> Result<Call, Failure> {
        // A hello may declare thousands of arguments, and a caller send as many.
        let declared: HashMap<&str, &Arg> = self.args.iter().map(|arg| (&*arg.name, arg)).collect();
        let mut bound = Fields::with_capacity(args.len());
        for (name, given) in args {
            let arg = declared.get(&**name).ok_or_else(|| self.undeclared(name))?;
            let (value, note) = match (arg.fits(given), &repairs) {
                (true, _) => (Some(given.clone()), None),
                (false, Some(_)) if given.is_null() && !arg.required => (None, Some("null was left out")),
                // Clients that show a form send this for a field that was left empty.
                (false, Some(_)) if given == "" && !arg.required => (None, Some("an empty text was left out")),
                (false, Some(_)) => {
                    (Some(arg.repair(given).ok_or_else(|| arg.misfit())?), Some("converted to the declared form"))
                }
                (false, None) => return Err(arg.misfit()),
            };
            if let (Some(note), Some(repairs)) = (note, &mut repairs) {
                repairs.push(Repair { arg: name.clone(), from: given.clone(), to: value.clone().into(), note });
            }
            bound.extend(value.map(|value| (name.clone(), value)));
        }
        if let Some(arg) = self.args.iter().find(|arg| arg.required && !bound.contains_key(&arg.name)) {
            return Err(Failure::bad_arg(format!("`{}` is required: {}.", arg.name, arg.expectation())));
        }
        if !self.any_of.is_empty() && !self.any_of.iter().any(|name| bound.contains_key(name)) {
            return Err(Failure::bad_arg(format!("Give at least one of: {}.", self.any_of.join(", "))));
        }
        Ok(Call { action: self.name.clone(), args: bound })
    }

    /// Gives command-line text the types that the operation declares, so that a PIN `0123` stays a string.
    pub fn typed(&self, args: &[(String, String)]) -> Fields {
        let value = |name: &str, text: &str| {
            let kind = self.args.iter().find(|arg| arg.name == name).map_or(Kind::Untyped, |arg| arg.kind);
            match (kind, serde_json::from_str(text)) {
                (_, Ok(quoted @ Value::String(_))) => quoted,
                (Kind::Untyped, Ok(scalar @ (Value::Number(_) | Value::Bool(_)))) => scalar,
                _ => kind.convert(&text.into()).unwrap_or_else(|| text.into()),
            }
        };
        args.iter().map(|(name, text)| (name.clone(), value(name, text))).collect()
    }

    fn undeclared(&self, name: &str) -> Failure {
        if RESERVED.contains(&name) {
            return Failure::bad_arg(format!("`{name}` is filled in for you. Leave it out."));
        }
        let names: Vec<_> = self.args.iter().map(|arg| &*arg.name).collect();
        let takes = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        Failure::bad_arg(format!("`{}` has no argument `{name}`. It takes: {takes}.", self.name))
    }
}

impl Arg {
    /// What fits, in words: "an integer from 0 to 100".
    pub fn expectation(&self) -> String {
        if !self.choices.is_empty() {
            let choices: Vec<_> = self.choices.iter().map(Value::to_string).collect();
            let each = if self.kind == Kind::Array { "an array of" } else { "one of" };
            return format!("{each} {}", choices.join(", "));
        }
        let kind = match self.kind {
            Kind::String | Kind::Untyped => return "a string".into(),
            Kind::Bool => return "true or false".into(),
            Kind::Object => return "an object".into(),
            Kind::Array => return "an array".into(),
            Kind::Int => "an integer",
            Kind::Number => "a number",
        };
        match (&self.min, &self.max) {
            (Some(min), Some(max)) => format!("{kind} from {min} to {max}"),
            (Some(min), None) => format!("{kind} of {min} or more"),
            (None, Some(max)) => format!("{kind} of {max} or less"),
            (None, None) => kind.into(),
        }
    }

    fn fits(&self, value: &Value) -> bool {
        let within = |bound: &Option<Number>, outside| match (value, bound) {
            (Value::Number(number), Some(bound)) => compare(number, bound) != Some(outside),
            _ => true,
        };
        self.kind.holds(value)
            && within(&self.min, Ordering::Less)
            && within(&self.max, Ordering::Greater)
            && self.has_chosen(value)
    }

    /// The specification writes every `enum` as strings, whatever the argument's type. So `"1"` and `1` are the same
    /// choice, although `"1"` and `"1.0"` are not.
    fn has_chosen(&self, value: &Value) -> bool {
        if self.choices.is_empty() || (!value.is_array() && self.choices.contains(value)) {
            return true;
        }
        // Sets, because the choices and the items may each run to many thousands.
        let exact: HashSet<_> = self.choices.iter().collect();
        let meant: HashSet<_> = self.choices.iter().map(|choice| (choice.is_string(), meaning(choice))).collect();
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().all(|item| {
            exact.contains(item)
                || meant.contains(&(false, meaning(item)))
                || (!item.is_string() && meant.contains(&(true, meaning(item))))
        })
    }

    fn repair(&self, given: &Value) -> Option<Value> {
        let converted = self.kind.convert(given).filter(|value| self.fits(value));
        converted.or_else(|| {
            let wanted = given.as_str()?.trim().to_lowercase();
            let mut alike = self.choices.iter().filter(|c| c.as_str().is_some_and(|c| c.to_lowercase() == wanted));
            alike.next().filter(|choice| alike.next().is_none() && self.fits(choice)).cloned()
        })
    }

    /// The value stays out of the message, as it may be a PIN.
    fn misfit(&self) -> Failure {
        Failure::bad_arg(format!("`{}` must be {}.", self.name, self.expectation()))
    }
}

impl Kind {
    fn holds(self, value: &Value) -> bool {
        match self {
            Self::String => value.is_string(),
            Self::Int => value.is_i64() || value.is_u64(),
            Self::Number => value.is_number(),
            Self::Bool => value.is_boolean(),
            Self::Object => value.is_object(),
            Self::Array => value.is_array(),
            Self::Untyped => value.is_string() || value.is_number() || value.is_boolean(),
        }
    }

    /// The same value in this type, if nothing is lost.
    fn convert(self, value: &Value) -> Option<Value> {
        // Beyond this a float no longer holds every integer, so digits may already be gone.
        const EXACT: f64 = (1_u64 << 53) as f64;
        match (self, value) {
            (Self::Int, Value::Number(number)) if number.is_f64() => {
                number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < EXACT).map(|f| (f as i64).into())
            }
            (Self::Int | Self::Number, Value::String(text)) => {
                let text = text.trim();
                // "80.0" is 80, while "80.000000000000000001" only rounds to it.
                let whole = text.split_once('.').filter(|(_, zeros)| zeros.bytes().all(|b| b == b'0'));
                match whole.filter(|_| self == Self::Int).map_or(text, |(whole, _)| whole).parse::<i128>() {
                    Ok(integer) => Number::from_i128(integer).map(Value::Number),
                    Err(_) if self == Self::Number => Number::from_f64(text.parse().ok()?).map(Value::Number),
                    Err(_) => None,
                }
            }
            (Self::Bool, Value::String(text)) => match &*text.trim().to_ascii_lowercase() {
                "true" | "1" => Some(true.into()),
                "false" | "0" => Some(false.into()),
                _ => None,
            },
            (Self::Bool, Value::Number(number)) => number.as_u64().filter(|n| *n <= 1).map(|n| (n == 1).into()),
            // Not floats: 1.10 has already become 1.1.
            (Self::String, Value::Number(number)) if !number.is_f64() => Some(number.to_string().into()),
            (Self::Object | Self::Array, Value::String(text)) => {
                serde_json::from_str(text).ok().filter(|parsed| self.holds(parsed))
            }
            _ => None,
        }
    }
}

fn compare(a: &Number, b: &Number) -> Option<Ordering> {
    match (a.as_i128(), b.as_i128()) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => a.as_f64()?.partial_cmp(&b.as_f64()?),
    }
}

/// What a string spells in JSON, with a whole number in its one form.
fn meaning(value: &Value) -> Value {
    let spelt = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    let meant = spelt.filter(|spelt: &Value| !spelt.is_string()).unwrap_or_else(|| value.clone());
    Kind::Int.convert(&meant).filter(|_| meant.is_number()).unwrap_or(meant)
}
