//! One verdict: what was lost, where, why, and what to do.

use serde::{Deserialize, Serialize};

use crate::model::Cause;
use crate::setting::Fix;
use crate::view::{Evidence, Place, Stage};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Wanted packets were lost.
    Loss,
    /// None were lost yet, or a setting invites loss.
    Risk,
    /// A counter that looks alarming and is not.
    Harmless,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// The evidence allows no other cause.
    Confirmed,
    Likely,
    Possible,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Severity::Loss => "loss",
            Severity::Risk => "risk",
            Severity::Harmless => "harmless",
        }
    }
}

impl Confidence {
    pub fn name(self) -> &'static str {
        match self {
            Confidence::Confirmed => "confirmed",
            Confidence::Likely => "likely",
            Confidence::Possible => "possible",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub cause: Cause,
    pub severity: Severity,
    pub confidence: Confidence,
    /// Wire packets. A lost packet is counted in exactly one finding.
    pub packets: Option<u64>,
    /// `packets` may be too low: it comes from counters that take a merged buffer for one packet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub at_least: bool,
    /// All packets that came to this place, the lost ones included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out_of: Option<u64>,
    pub place: Place,
    /// The packet's way through the host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<Stage>,
    pub summary: String,
    pub evidence: Vec<Evidence>,
    pub remedies: Vec<Advice>,
    pub next_steps: Vec<Advice>,
    /// Things that would otherwise mislead the reader.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The names of guests that its texts hold, besides `place.vm`. `--redact` needs them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guests: Vec<String>,
    /// For a drop that no application missed, what one of the packets was: `late answer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub background: Option<String>,
    /// The remedies that `tune` can carry out. Plans are made from recordings, never from reports.
    #[serde(skip)]
    pub fixes: Vec<Fix>,
}

/// A remedy or a next step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advice {
    pub text: String,
    /// Ready to paste: anything from outside went through [`crate::text::shell_word`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl Finding {
    /// A finding of severity `loss`, to be filled in with the methods below.
    pub fn new(cause: Cause, confidence: Confidence, packets: Option<u64>, place: Place) -> Self {
        Self {
            cause,
            severity: Severity::Loss,
            confidence,
            packets,
            at_least: false,
            out_of: None,
            place,
            path: Vec::new(),
            summary: String::new(),
            evidence: Vec::new(),
            remedies: Vec::new(),
            next_steps: Vec::new(),
            notes: Vec::new(),
            guests: Vec::new(),
            background: None,
            fixes: Vec::new(),
        }
    }

    pub fn cite(&mut self, text: impl Into<String>, origin: impl Into<String>) {
        self.evidence.push(Evidence { text: text.into(), origin: origin.into() });
    }

    /// `command` is a `String`, or `None` where there is nothing to paste.
    pub fn remedy(&mut self, text: impl Into<String>, command: impl Into<Option<String>>) {
        self.remedies.push(Advice { text: text.into(), command: command.into() });
    }

    pub fn next_step(&mut self, text: impl Into<String>, command: impl Into<Option<String>>) {
        self.next_steps.push(Advice { text: text.into(), command: command.into() });
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }
}
