//! Plans and journals as JSON. People edit plans, so nothing in one is taken on trust.

mod fields;

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::fields::Fields;
use super::{Entry, Step};
use crate::parse::clean;

const VERSION: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it is not a {0} of dropsleuth, which begins with {{\"dropsleuth_{0}\": {VERSION}")]
    Foreign(&'static str),
    #[error("it has format version {0}, and this dropsleuth reads version {VERSION}: upgrade it")]
    Newer(u64),
    #[error("line {line}: {message}")]
    Invalid { line: usize, message: String },
    #[error("two steps set the {0}: keep one")]
    Repeated(String),
}

impl From<serde_json::Error> for FileError {
    fn from(error: serde_json::Error) -> Self {
        let text = error.to_string();
        let message = text.rsplit_once(" at line ").map_or(text.as_str(), |(message, _)| message);
        FileError::Invalid { line: error.line(), message: message.to_owned() }
    }
}

/// Always written as the current version; [`read`] checks it before all else.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        VERSION.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(deserializer).map(|_| Version)
    }
}

pub(super) fn read<T: DeserializeOwned>(bytes: &[u8], what: &'static str) -> Result<T, FileError> {
    let text = clean::decode(bytes).filter(|text| text.trim_start().starts_with('{'));
    let text = text.ok_or(FileError::Foreign(what))?;
    let whole: serde_json::Value = serde_json::from_str(&text)?;
    match whole[format!("dropsleuth_{what}")].as_u64() {
        Some(1..=VERSION) => Ok(serde_json::from_str(&text)?),
        Some(newer @ 1..) => Err(FileError::Newer(newer)),
        _ => Err(FileError::Foreign(what)),
    }
}

pub(super) fn to_text(file: &impl Serialize) -> String {
    serde_json::to_string_pretty(file).expect("all keys are text") + "\n"
}

/// Whether the step would be read back. Names in a recording come from outside too.
pub(super) fn is_valid(step: &Step) -> bool {
    Step::try_from(Fields::from(step)).is_ok()
}

/// Converts while the parser still stands at the object, so that an error has its line.
struct Checked<T>(PhantomData<T>);

impl<'de, T: TryFrom<Fields, Error = String>> Visitor<'de> for Checked<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with \"setting\", \"old\" and \"new\"")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        let fields = Fields::deserialize(MapAccessDeserializer::new(map))?;
        T::try_from(fields)
            .map_err(|why| A::Error::custom(format!("in the step that ends here, {why}")))
    }
}

macro_rules! stored_as_fields {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Fields::from(self).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_map(Checked(PhantomData))
            }
        }
    )*};
}

stored_as_fields!(Step, Entry);
