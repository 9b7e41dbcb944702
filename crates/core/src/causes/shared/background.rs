//! Drops that no application missed. They keep their cause and count, and are harmless.

use crate::causes::prelude::*;
use crate::model::{Audience, Content};

/// Books a loss as background. `what` follows its count in the report's one line on them all.
pub fn book<'l, 'a>(
    ledger: &'l mut Ledger<'a>,
    cause: Cause,
    loss: &Loss<'a>,
    what: &str,
    summary: String,
) -> &'l mut Finding {
    let finding = ledger.book(cause, loss);
    finding.severity = Severity::Harmless;
    finding.background = Some(what.to_owned());
    finding.summary = summary;
    finding
}

/// Books the broadcasts among what a filter dropped, and gives back the rest.
///
/// `filter` is the subject of a sentence.
pub fn without_broadcasts<'a>(
    view: &View,
    ledger: &mut Ledger<'a>,
    cause: Cause,
    mut loss: Loss<'a>,
    filter: &str,
) -> Option<Loss<'a>> {
    let dropped = |part: &Loss| {
        format!("{filter} dropped {}{}", count(part.packets, "packet"), view.on_device(part.spot))
    };
    if let Some(chatter) = loss.take(|site| site.content == Some(Content::Chatter)) {
        let summary = format!(
            "{}: broadcasts and link-local multicast, which go to everybody and need no answer.",
            dropped(&chatter)
        );
        book(ledger, cause, &chatter, "filtered broadcast", summary);
    }
    // These are mostly about other hosts. They are missed when somebody waits for an answer.
    let somebody_waits = view.namespaces.iter().any(|namespace| !namespace.unresolved.is_empty());
    let is_addressing = |site: &crate::model::DropSite| {
        !somebody_waits
            && site.audience == Audience::Group
            && site.content == Some(Content::Addressing)
    };
    if let Some(requests) = loss.take(is_addressing) {
        let finding = ledger.book(cause, &requests);
        finding.severity = Severity::Risk;
        finding.summary = format!(
            "{}: ARP, neighbour discovery or DHCP sent to everybody. No watched host is waiting for a neighbour's answer.",
            dropped(&requests)
        );
        finding.next_step(
            "If a host on this link cannot be reached or gets no address, let these through.",
            None,
        );
    }
    (loss.packets > 0).then_some(loss)
}
