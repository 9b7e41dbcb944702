//! Patterns over the places where the kernel frees packets.

use crate::model::{Audience, DropSite};

/// Matches traced drops. A `*` in a name stands for any text.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Site {
    /// `None` matches only drops without a reason.
    reason: Option<&'static str>,
    function: &'static str,
    unicast_only: bool,
}

impl Site {
    pub const fn reason(reason: &'static str) -> Self {
        Self { reason: Some(reason), ..Self::function("*") }
    }

    /// A drop in this function for which the kernel gives no reason.
    pub const fn function(function: &'static str) -> Self {
        Self { reason: None, function, unicast_only: false }
    }

    pub const fn at(self, function: &'static str) -> Self {
        Self { function, ..self }
    }

    pub const fn unicast(self) -> Self {
        Self { unicast_only: true, ..self }
    }

    pub fn matches(&self, site: &DropSite) -> bool {
        let reason = match (self.reason, &site.reason) {
            (Some(pattern), Some(reason)) => glob(pattern, reason),
            (pattern, reason) => pattern.is_none() && reason.is_none(),
        };
        reason
            && glob(self.function, &site.function)
            && !(self.unicast_only && site.audience == Audience::Group)
    }

    pub fn any_matches(patterns: &[Site], site: &DropSite) -> bool {
        patterns.iter().any(|pattern| pattern.matches(site))
    }
}

fn glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return name == pattern };
    name.strip_prefix(prefix).is_some_and(|tail| {
        rest.is_empty()
            || (0..tail.len()).filter_map(|skip| tail.get(skip..)).any(|end| glob(rest, end))
    })
}
