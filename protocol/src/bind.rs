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
    /// This is null if the argument was left out.
    pub to: Value,
    pub note: &'static str,
}

impl Call {
    /// Returns a call with no arguments, such as `who`, which needs no declaration to be checked against.
    pub(crate) fn without_args(action: &str) -> Self {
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

    /// Returns a required argument, as any type that can hold it.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T, Failure> {
        self.optional(name)?.ok_or_else(|| Failure::bad_arg(format!("`{name}` is required.")))
    }

    /// Returns an argument that may be left out, as any type that can hold it.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        let Some(value) = self.args.get(name) else { return Ok(None) };
        match T::deserialize(value) {
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(Failure::bad_arg(format!("`{name}` is out of range."))),
        }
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
            if arg.fits(given) {
                bound.insert(name.clone(), given.clone());
                continue;
            }
            let Some(repairs) = &mut repairs else { return Err(arg.mismatch()) };
            let Some(repair) = arg.repair(given) else { return Err(arg.mismatch()) };
            if !repair.to.is_null() {
                bound.insert(name.clone(), repair.to.clone());
            }
            repairs.push(repair);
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
        let mut fields = Fields::new();
        for (name, text) in args {
            let declared = self.args.iter().find(|arg| arg.name == *name);
            let kind = declared.map_or(Kind::Untyped, |arg| arg.kind);
            fields.insert(name.clone(), kind.read_text(text));
        }
        fields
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
    /// Says in words what fits, such as "an integer from 0 to 100".
    pub fn expectation(&self) -> String {
        if !self.choices.is_empty() {
            let choices: Vec<_> = self.choices.iter().map(Value::to_string).collect();
            let lead = if self.kind == Kind::Array { "an array of" } else { "one of" };
            return format!("{lead} {}", choices.join(", "));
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
        self.kind.holds(value) && self.is_in_range(value) && self.is_among_choices(value)
    }

    fn is_in_range(&self, value: &Value) -> bool {
        let Value::Number(number) = value else { return true };
        let is_too_low = self.min.as_ref().is_some_and(|min| compare(number, min) == Some(Ordering::Less));
        let is_too_high = self.max.as_ref().is_some_and(|max| compare(number, max) == Some(Ordering::Greater));
        !is_too_low && !is_too_high
    }

    /// Returns true if the value, or each item of an array, is one of the choices.
    ///
    /// The specification writes every `enum` as strings, whatever the argument's type. So `"1"` and `1` are the same
    /// choice. Two strings must be equal, though, so `"1"` and `"1.0"` are not.
    fn is_among_choices(&self, value: &Value) -> bool {
        if self.choices.is_empty() {
            return true;
        }
        let items = match value {
            Value::Array(items) => items.as_slice(),
            _ if self.choices.contains(value) => return true,
            _ => std::slice::from_ref(value),
        };
        // These are sets because the choices and the items may each run to many thousands.
        let exact: HashSet<_> = self.choices.iter().collect();
        let strings: HashSet<_> = self.choices.iter().filter(|choice| choice.is_string()).map(canonical).collect();
        let others: HashSet<_> = self.choices.iter().filter(|choice| !choice.is_string()).map(canonical).collect();
        items.iter().all(|item| {
            if exact.contains(item) {
                return true;
            }
            let canonical = canonical(item);
            others.contains(&canonical) || (!item.is_string() && strings.contains(&canonical))
        })
    }

    /// Returns a change that makes `given` fit and loses nothing, if there is one.
    fn repair(&self, given: &Value) -> Option<Repair> {
        let repair = |to, note| Some(Repair { arg: self.name.clone(), from: given.clone(), to, note });
        if !self.required && given.is_null() {
            return repair(Value::Null, "null was left out");
        }
        // Clients that show a form send this for a field that was left empty.
        if !self.required && given == "" {
            return repair(Value::Null, "an empty text was left out");
        }
        let converted = match self.kind.convert(given) {
            Some(converted) if self.fits(&converted) => converted,
            _ => self.choice_in_another_case(given.as_str()?)?.clone(),
        };
        repair(converted, "converted to the declared form")
    }

    /// Returns the choice that differs from `text` only in case and outer spaces, if exactly one does.
    fn choice_in_another_case(&self, text: &str) -> Option<&Value> {
        let wanted = text.trim().to_lowercase();
        let is_alike = |choice: &&Value| choice.as_str().is_some_and(|choice| choice.to_lowercase() == wanted);
        let alike: Vec<_> = self.choices.iter().filter(is_alike).collect();
        match alike[..] {
            [only] if self.fits(only) => Some(only),
            _ => None,
        }
    }

    /// Refuses a value that does not fit. The value stays out of the message, as it may be a PIN.
    fn mismatch(&self) -> Failure {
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

    /// Reads command-line text as this type. What cannot be read so stays a string, for binding to refuse.
    fn read_text(self, text: &str) -> Value {
        match serde_json::from_str(text) {
            Ok(quoted @ Value::String(_)) => quoted,
            Ok(scalar @ (Value::Number(_) | Value::Bool(_))) if self == Self::Untyped => scalar,
            _ => {
                let string = Value::from(text);
                self.convert(&string).unwrap_or(string)
            }
        }
    }

    /// Returns the same value in this type, if nothing is lost.
    fn convert(self, value: &Value) -> Option<Value> {
        match (self, value) {
            (Self::Int, Value::Number(number)) if number.is_f64() => float_to_integer(number.as_f64()?),
            (Self::Int, Value::String(text)) => parse_integer(text.trim()),
            (Self::Number, Value::String(text)) => parse_number(text.trim()),
            (Self::Bool, Value::String(text)) => match &*text.trim().to_ascii_lowercase() {
                "true" | "1" => Some(true.into()),
                "false" | "0" => Some(false.into()),
                _ => None,
            },
            (Self::Bool, Value::Number(number)) => match number.as_u64() {
                Some(0) => Some(false.into()),
                Some(1) => Some(true.into()),
                _ => None,
            },
            // A float is not converted, since 1.10 has already become 1.1.
            (Self::String, Value::Number(number)) if !number.is_f64() => Some(number.to_string().into()),
            (Self::Object | Self::Array, Value::String(text)) => {
                serde_json::from_str(text).ok().filter(|parsed| self.holds(parsed))
            }
            _ => None,
        }
    }
}

fn float_to_integer(float: f64) -> Option<Value> {
    // Beyond this a float no longer holds every integer, so digits may already be gone.
    const MAX_EXACT: f64 = (1_u64 << 53) as f64;
    let is_exact = float.fract() == 0.0 && float.abs() < MAX_EXACT;
    is_exact.then(|| Value::from(float as i64))
}

fn parse_integer(text: &str) -> Option<Value> {
    // "80.0" is 80, while "80.000000000000000001" only rounds to it.
    let digits = match text.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|b| b == b'0') => whole,
        _ => text,
    };
    Number::from_i128(digits.parse().ok()?).map(Value::Number)
}

fn parse_number(text: &str) -> Option<Value> {
    let number = match text.parse::<i128>() {
        Ok(integer) => Number::from_i128(integer),
        Err(_) => Number::from_f64(text.parse().ok()?),
    };
    number.map(Value::Number)
}

fn compare(a: &Number, b: &Number) -> Option<Ordering> {
    match (a.as_i128(), b.as_i128()) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => a.as_f64()?.partial_cmp(&b.as_f64()?),
    }
}

/// Returns the form in which choices are compared. A string that spells another JSON type becomes that type, and a
/// whole float becomes an integer.
fn canonical(value: &Value) -> Value {
    let parsed = match value.as_str().map(serde_json::from_str::<Value>) {
        Some(Ok(parsed)) if !parsed.is_string() => parsed,
        _ => value.clone(),
    };
    if parsed.is_number()
        && let Some(integer) = Kind::Int.convert(&parsed)
    {
        return integer;
    }
    parsed
}
