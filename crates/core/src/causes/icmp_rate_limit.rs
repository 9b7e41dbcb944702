//! A router forwarded every probe, and did not answer all of those meant for itself.

use super::prelude::*;

rule! {
    ICMP_RATE_LIMIT = "icmp-rate-limit",
    title: "router limits its answers",
    listings: &[HOPS],
}

const DOC: &str = "\
Routers limit the ICMP errors that they send, and some send none. `mtr` shows that as loss at \
their hop. Real loss would show at every later hop as well.

It is read from the text of `mtr`, when a later hop answered the probes that an earlier one missed.

Nothing needs to change. Only loss that lasts to the final hop counts.";

const HOPS: Reading = Reading {
    listing: Listing::QuietHop,
    unit: Unit::Signs("unanswered probe"),
    severity: Severity::Harmless,
    confidence: Confidence::Likely,
    summary: "The loss that mtr shows at {names} does not last to later hops, so those routers only limit their answers.",
    remedy: None,
    next_step: None,
};

/// Its listing is all the evidence there is.
fn check<'a>(_: &'a View<'a>, _: &mut Ledger<'a>) {}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(Scene::pasted().listed(Listing::QuietHop, 3), None)],
        near_miss: vec![Scene::pasted().listed(Listing::QuietHop, 0)],
    }
}
