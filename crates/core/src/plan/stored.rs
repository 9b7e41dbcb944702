//! Plans and journals as JSON. People edit plans, so nothing in one is taken on trust.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Entry, Step};
use crate::model::Cause;
use crate::setting::fields::{Fields, need, take_value};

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

pub(super) fn read<T: DeserializeOwned>(text: &str, what: &'static str) -> Result<T, FileError> {
    if !text.trim_start().starts_with('{') {
        return Err(FileError::Foreign(what));
    }
    let whole: serde_json::Value = serde_json::from_str(text)?;
    match whole[format!("dropsleuth_{what}")].as_u64() {
        Some(1..=VERSION) => Ok(serde_json::from_str(text)?),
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

impl From<&Step> for Fields {
    fn from(step: &Step) -> Self {
        let mut fields = Self::new(&step.setting, Some(&step.old), &step.new);
        fields.cause = Some(step.cause.name().to_owned());
        (fields.why, fields.cost) = (Some(step.why.clone()), Some(step.cost.clone()));
        (fields.disturbs_traffic, fields.optional) = (Some(step.disturbs_traffic), step.optional);
        fields
    }
}

impl TryFrom<Fields> for Step {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        let setting = fields.take_setting()?;
        let cause = need(&mut fields.cause, "cause")?.parse::<Cause>();
        let cause = cause.map_err(|error| error.to_string())?;
        let old = take_value(&mut fields.old, "old", setting.knob.kind().unbounded())?;
        let new = take_value(&mut fields.new, "new", setting.knob.kind())?;
        let mut step = Step::new(cause, setting, old, new, &fields.why.take().unwrap_or_default());
        step.cost = fields.cost.take().unwrap_or(step.cost);
        step.disturbs_traffic |= fields.disturbs_traffic.take().unwrap_or(false);
        step.optional = std::mem::take(&mut fields.optional);
        fields.refuse_the_rest(&step.setting).map(|()| step)
    }
}

impl From<&Entry> for Fields {
    fn from(entry: &Entry) -> Self {
        let mut fields = Self::new(&entry.setting, Some(&entry.old), &entry.new);
        (fields.netns_id, fields.ifindex) = (entry.netns_id, entry.ifindex);
        fields
    }
}

impl TryFrom<Fields> for Entry {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        let setting = fields.take_setting()?;
        let kind = setting.knob.kind().unbounded();
        Ok(Entry {
            old: take_value(&mut fields.old, "old", kind)?,
            new: take_value(&mut fields.new, "new", kind)?,
            netns_id: fields.netns_id,
            ifindex: fields.ifindex,
            setting,
        })
    }
}
