//! A switch or router had no room in a port's output queue.

use super::prelude::*;

rule! {
    SWITCH_OUTPUT_DROP = "switch-output-drop",
    title: "switch's output queue full",
    listings: &[DROPS],
}

const DOC: &str = "\
More came for a port than it could send, or than its QoS policy allows. Bursts from faster or \
several ports do that within milliseconds, so the average rate can look low.

It is read from a switch's `show interfaces` in text, as Cisco's, Arista's and Juniper's systems \
print it. No counter of a host shows it.

Give the queue more buffer, pace the senders, or use a faster link.";

const DROPS: Reading = Reading {
    listing: Listing::SwitchOutputDrops,
    unit: Unit::Counter,
    severity: Severity::Loss,
    confidence: Confidence::Likely,
    summary: "The switch dropped {amount} that were to leave{on}, as it does when bursts fill the port's queue or exceed its QoS policy.",
    remedy: Some(
        "Give the queue that drops more buffer or bandwidth, pace the senders, or use a faster link.",
    ),
    next_step: None,
};

/// Its listing is all the evidence there is.
fn check<'a>(_: &'a View<'a>, _: &mut Ledger<'a>) {}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(Scene::pasted().listed(Listing::SwitchOutputDrops, 30), Some(30))],
        near_miss: vec![Scene::pasted().listed(Listing::SwitchOutputDrops, 0)],
    }
}
