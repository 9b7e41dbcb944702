//! From findings to typed changes of settings, and the files that hold those.

mod cpus;
mod export;
mod journal;
mod layout;
mod planner;
mod steering;
mod stored;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use crate::setting::{Channel, DeviceKnob, Knob, ProcessId, Setting, Sysctl, Value};
pub use export::{Export, Snippet, export};
pub use journal::{Entry, Journal, Purpose};
pub use planner::{plan, plan_from_report};
pub use stored::FileError;
pub use verify::{Measured, Proof};

use crate::report::Cause;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    #[serde(rename = "dropsleuth_plan")]
    version: stored::Version,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The namespaces that were watched; none stands for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub watched: Vec<String>,
    pub steps: Vec<Step>,
    /// What needs a reboot, a restart or a person. It is only ever printed.
    #[serde(default)]
    pub manual: Vec<Manual>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub cause: Cause,
    pub setting: Setting,
    pub old: Value,
    pub new: Value,
    pub why: String,
    pub cost: String,
    pub disturbs_traffic: bool,
    /// Its process or socket may have ended by now; the rest of the plan holds without it.
    pub optional: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manual {
    pub cause: Cause,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl Step {
    pub fn new(cause: Cause, setting: Setting, old: Value, new: Value, why: &str) -> Self {
        Self {
            cause,
            old,
            new,
            why: why.to_owned(),
            cost: setting.knob.cost().to_owned(),
            disturbs_traffic: setting.knob.disturbs_traffic(),
            optional: false,
            setting,
        }
    }
}

impl Plan {
    pub fn read(text: &str) -> Result<Self, FileError> {
        let plan: Self = stored::read(text, "plan")?;
        let mut seen = BTreeSet::new();
        match plan.steps.iter().find(|step| !seen.insert(&step.setting)) {
            Some(step) => Err(FileError::Repeated(step.setting.to_string())),
            None => Ok(plan),
        }
    }

    pub fn to_text(&self) -> String {
        stored::to_text(self)
    }

    pub fn causes(&self) -> BTreeSet<Cause> {
        self.steps.iter().map(|step| step.cause).collect()
    }

    /// Keeps what belongs to these causes; everything, if none is given.
    pub fn keep_only(&mut self, causes: &[Cause]) {
        self.steps.retain(|step| causes.is_empty() || causes.contains(&step.cause));
        self.manual.retain(|manual| causes.is_empty() || causes.contains(&manual.cause));
    }

    /// Adds a step that changes something. Of two numbers for one setting, the larger stands.
    fn add(&mut self, step: Step) {
        match self.steps.iter_mut().find(|known| known.setting == step.setting) {
            Some(known) if step.new.number() > known.new.number() => *known = step,
            None if step.old != step.new && stored::is_valid(&step) => self.steps.push(step),
            _ => {}
        }
    }

    fn by_hand(&mut self, cause: Cause, text: impl Into<String>, command: Option<String>) {
        let manual = Manual { cause, text: text.into(), command };
        if !self.manual.contains(&manual) {
            self.manual.push(manual);
        }
    }
}
