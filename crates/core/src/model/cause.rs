//! The id of a cause of loss. What it means is in `causes`.

use std::fmt;

use serde::Deserialize;
use serde_with::SerializeDisplay;

const LONGEST: usize = 48;

/// Such as `tap-queue-full`. One from a newer version is kept as it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, SerializeDisplay, Deserialize)]
#[serde(try_from = "String")]
pub struct Cause([u8; LONGEST]);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no id of a cause, which has 1 to {LONGEST} letters, digits and dashes")]
pub struct MalformedCause(String);

impl Cause {
    pub(crate) const fn new(id: &str) -> Self {
        let mut padded = [0; LONGEST];
        padded.split_at_mut(id.len()).0.copy_from_slice(id.as_bytes());
        Self(padded)
    }

    pub fn name(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

impl TryFrom<String> for Cause {
    type Error = MalformedCause;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        match id.len() {
            1..=LONGEST if is_plain => Ok(Self::new(&id)),
            _ => Err(MalformedCause(id)),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
