//! Reading one table of the file into the structs that declare its settings.
//!
//! serde's `flatten` would do this, but it cannot refuse an unknown key, and its errors lose their line numbers. An
//! error gets the line of the key or value that is being read, so each check here is made within a seed.

use std::fmt;

use bmahs_gateway::config::{Field, Key};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, MapAccess, Visitor},
};

/// A table of the file, which has settings and further tables.
pub(super) trait Table {
    /// These are the keys of the tables within it.
    const NESTED: &[&str];

    /// Lends its own settings, without those of the nested tables.
    fn fields(&mut self) -> Vec<Field<'_>>;

    /// Reads the next value of `map` as the nested table `name`.
    fn read_nested<'de, A: MapAccess<'de>>(&mut self, name: &str, map: &mut A) -> Result<(), A::Error>;

    fn keys_of_fields(&mut self) -> Vec<Key> {
        self.fields().iter().map(|field| field.key).collect()
    }
}

/// Reads into a [`Table`], whose settings keep their values unless they are given.
pub(super) struct TableReader<'a, T>(pub &'a mut T);

impl<'de, T: Table> DeserializeSeed<'de> for TableReader<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, T: Table> Visitor<'de> for TableReader<'_, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(table) = self;
        let mut known: Vec<&str> = table.keys_of_fields().iter().map(|key| key.name).collect();
        known.extend(T::NESTED);
        while let Some(name) = map.next_key_seed(KeyReader { known: &known })? {
            match table.fields().into_iter().find(|field| field.key.name == name) {
                Some(field) => map.next_value_seed(ValueReader(field))?,
                None => table.read_nested(&name, &mut map)?,
            }
        }
        Ok(())
    }
}

/// Reads a key, and refuses one that is not known.
struct KeyReader<'a> {
    known: &'a [&'a str],
}

impl<'de> DeserializeSeed<'de> for KeyReader<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        let name = String::deserialize(deserializer)?;
        if !self.known.contains(&name.as_str()) {
            let expected = self.known.join("`, `");
            return Err(D::Error::custom(format!("unknown field `{name}`, expected one of `{expected}`")));
        }
        Ok(name)
    }
}

/// Reads the value of one setting.
struct ValueReader<'a>(Field<'a>);

impl<'de> DeserializeSeed<'de> for ValueReader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let Self(field) = self;
        let value = toml::Value::deserialize(deserializer)?;
        field.value.set_from_toml(value).map_err(D::Error::custom)
    }
}
