//! What to put back. It is written before anything changes.

use serde::{Deserialize, Serialize};

use super::stored::{self, FileError, Version};
use super::{Setting, Value};
use crate::model::NetnsId;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    #[serde(rename = "dropsleuth_journal")]
    version: Version,
    pub purpose: Purpose,
    /// A reboot has reset all that a journal of an earlier boot speaks of.
    pub boot_id: String,
    /// In the order of changing, so undone from the end.
    pub entries: Vec<Entry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Tune,
    /// To be undone unless somebody confirms it in time.
    Unconfirmed,
    Bisect,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub setting: Setting,
    pub old: Value,
    /// The same as `old` for a setting that is not changed on purpose, or more than once.
    pub new: Value,
    /// These tell a namespace or device from a later one of the same name.
    pub netns_id: Option<NetnsId>,
    pub ifindex: Option<u32>,
}

impl Journal {
    pub fn new(purpose: Purpose, boot_id: String, entries: Vec<Entry>) -> Self {
        Self { version: Version, purpose, boot_id, entries }
    }

    pub fn read(text: &str) -> Result<Self, FileError> {
        stored::read(text, "journal")
    }

    pub fn to_text(&self) -> String {
        stored::to_text(self)
    }
}
