//! What a device says that it can do.

use std::{collections::HashSet, ops::RangeInclusive};

use serde_json::{Number, Value};

use crate::{
    Dialect, Fields,
    json::{Lenient, put},
};

/// The client fills these in on every request, so they are never arguments.
pub(crate) const RESERVED: [&str; 2] = ["agent", "token"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operation {
    pub name: String,
    pub description: String,
    /// How to read a success.
    pub result: String,
    pub args: Vec<Arg>,
    pub returns: Vec<Arg>,
    /// Arguments of which at least one must be given.
    pub any_of: Vec<String>,
    /// The operation changes nothing, so it needs no lease. This is our extension.
    pub read_only: bool,
}

/// An argument, or a field of a result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arg {
    pub name: String,
    pub description: String,
    pub kind: Kind,
    pub required: bool,
    pub min: Option<Number>,
    pub max: Option<Number>,
    pub choices: Vec<Value>,
    pub unit: String,
    pub default: Option<Value>,
    pub example: Option<Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    String,
    Int,
    Number,
    Bool,
    Object,
    Array,
    /// The argument was declared by name alone, or with a type that we do not know. It is shown as a string, and any
    /// scalar passes unchanged.
    #[default]
    Untyped,
}

impl Operation {
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self { name: name.into(), description: description.into(), ..Self::default() }
    }

    pub fn arg(mut self, arg: Arg) -> Self {
        self.args.push(arg);
        self
    }

    pub fn returns(mut self, field: Arg) -> Self {
        self.returns.push(field);
        self
    }

    pub fn result(mut self, result: impl Into<String>) -> Self {
        self.result = result.into();
        self
    }

    pub fn any_of<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        self.any_of = names.into_iter().map(str::to_owned).collect();
        self
    }

    pub fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }

    /// Returns the arguments for a method that a client calls by itself. They are those that `known_value` supplies,
    /// and the default or the example of any other that is required.
    pub fn fill(&self, known_value: impl Fn(&Arg) -> Option<Value>) -> Fields {
        let mut args = Fields::new();
        for arg in &self.args {
            if let Some(value) = known_value(arg) {
                args.insert(arg.name.clone(), value);
            } else if arg.required
                && let Some(suggested) = arg.default.as_ref().or(arg.example.as_ref())
            {
                args.insert(arg.name.clone(), suggested.clone());
            }
        }
        args
    }

    pub fn to_fields(&self, dialect: Dialect) -> Fields {
        let args: Vec<_> = self.args.iter().map(|arg| arg.to_fields(dialect, Some(arg.required))).collect();
        let returns: Vec<_> = self.returns.iter().map(|field| field.to_fields(dialect, None)).collect();
        let mut fields = crate::fields! {
            "name": self.name,
            dialect.key("description", "desc"): self.description,
            "args": args,
            "result": self.result,
            "returns": returns,
        };
        put(&mut fields, "any_of", self.any_of.clone());
        put(&mut fields, "read_only", self.read_only.then_some(true));
        fields
    }

    pub(crate) fn read(value: &Value) -> Option<Self> {
        let fields = value.as_object()?;
        let mut args = Arg::read_all(fields.array(&["args"]));
        // Some devices list these as arguments, but they are the client's to fill in.
        args.retain(|arg| !RESERVED.contains(&arg.name.as_str()));
        Some(Self {
            name: fields.text(&["name"]).filter(|name| name.len() <= 255)?.to_owned(),
            description: fields.string(&["description", "desc"]),
            result: fields.string(&["result"]),
            args,
            returns: Arg::read_all(fields.array(&["returns"])),
            any_of: fields.strings(&["any_of"]),
            read_only: fields.flag("read_only"),
        })
    }
}

impl Arg {
    /// Declares a required argument.
    pub fn new(name: impl Into<String>, kind: Kind, description: impl Into<String>) -> Self {
        Self { name: name.into(), description: description.into(), kind, required: true, ..Self::default() }
    }

    pub fn string(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(name, Kind::String, description)
    }

    pub fn int(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(name, Kind::Int, description)
    }

    pub fn number(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(name, Kind::Number, description)
    }

    pub fn bool(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self::new(name, Kind::Bool, description)
    }

    pub fn optional(mut self) -> Self {
        self.required = false;
        self
    }

    pub fn range<T: Into<Value>>(mut self, range: RangeInclusive<T>) -> Self {
        let (min, max) = range.into_inner();
        self.min = min.into().as_number().cloned();
        self.max = max.into().as_number().cloned();
        self
    }

    pub fn min(mut self, min: impl Into<Value>) -> Self {
        self.min = min.into().as_number().cloned();
        self
    }

    pub fn choices(mut self, choices: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.choices = choices.into_iter().map(Into::into).collect();
        self
    }

    pub fn unit(mut self, unit: impl Into<String>) -> Self {
        self.unit = unit.into();
        self
    }

    /// Makes the argument optional. The device applies the default, and a client only shows it.
    pub fn defaults_to(mut self, value: impl Into<Value>) -> Self {
        self.default = Some(value.into());
        self.optional()
    }

    pub fn example(mut self, value: impl Into<Value>) -> Self {
        self.example = Some(value.into());
        self
    }

    /// Writes the declaration. `required` is `None` for a field of a result, where the protocol has no such key.
    fn to_fields(&self, dialect: Dialect, required: Option<bool>) -> Fields {
        let mut fields = crate::fields! { "name": self.name, "type": self.kind.name() };
        put(&mut fields, "required", required);
        put(&mut fields, dialect.key("description", "desc"), &*self.description);
        put(&mut fields, "min", self.min.clone());
        put(&mut fields, "max", self.max.clone());
        put(&mut fields, "enum", self.choices.clone());
        put(&mut fields, "unit", &*self.unit);
        put(&mut fields, "default", self.default.clone());
        put(&mut fields, "example", self.example.clone());
        fields
    }

    /// Reads a list of declarations. Of two with one name, the first is kept.
    fn read_all(list: &[Value]) -> Vec<Self> {
        let mut names = HashSet::new();
        let mut args = Vec::new();
        for arg in list.iter().filter_map(Self::read) {
            if names.insert(arg.name.clone()) {
                args.push(arg);
            }
        }
        args.shrink_to_fit();
        args
    }

    fn read(value: &Value) -> Option<Self> {
        if let Some(name) = value.as_str().filter(|name| !name.is_empty()) {
            return Some(Self { name: name.to_owned(), ..Self::default() });
        }
        let fields = value.as_object()?;
        let bound = |key| fields.get(key).and_then(Value::as_number).cloned();
        Some(Self {
            name: fields.text(&["name"])?.to_owned(),
            description: fields.string(&["description", "desc"]),
            kind: Kind::from_name(fields.text(&["type"]).unwrap_or_default()),
            required: fields.flag("required"),
            min: bound("min"),
            max: bound("max"),
            choices: fields.array(&["enum"]).to_vec(),
            unit: fields.string(&["unit"]),
            default: fields.any(&["default"]).cloned(),
            example: fields.any(&["example"]).cloned(),
        })
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::String | Self::Untyped => "string",
            Self::Int => "int",
            Self::Number => "number",
            Self::Bool => "bool",
            Self::Object => "object",
            Self::Array => "array",
        }
    }

    /// Takes the spellings of the Python device SDK as well as the specification's.
    pub fn from_name(name: &str) -> Self {
        match &*name.trim().to_ascii_lowercase() {
            "string" | "str" => Self::String,
            "int" | "integer" => Self::Int,
            "number" | "float" => Self::Number,
            "bool" | "boolean" => Self::Bool,
            "object" => Self::Object,
            "array" => Self::Array,
            _ => Self::Untyped,
        }
    }
}
