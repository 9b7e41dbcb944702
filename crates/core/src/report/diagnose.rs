//! From a recording to its report.

use std::sync::LazyLock;

use super::{Accounting, Coverage, Report, SetAside, guest, known_bugs, merged, totals, unchecked};
use crate::causes::shared::listings;
use crate::causes::{self, RULES, Rule, Turn};
use crate::ledger::Ledger;
use crate::model::Recording;
use crate::view::View;

/// Checks a recording for every cause.
pub fn diagnose(recording: &Recording) -> Report {
    static ORDERED: LazyLock<Vec<&Rule>> =
        LazyLock::new(|| causes::in_order_of_claims(RULES.iter()));
    diagnose_with(recording, &ORDERED)
}

pub(crate) fn diagnose_with(recording: &Recording, rules: &[&Rule]) -> Report {
    let view = View::new(recording);
    let mut ledger = Ledger::new(&view, |cause| causes::rule(cause).map_or(&[], |it| it.overlaps));
    let (claiming, inferring) =
        rules.split_at(rules.partition_point(|it| it.turn < Turn::Inference));
    claiming.iter().for_each(|rule| (rule.check)(&view, &mut ledger));
    rules.iter().for_each(|rule| listings::report(&view, &mut ledger, rule));
    inferring.iter().for_each(|rule| (rule.check)(&view, &mut ledger));

    let (mut findings, notes, set_aside) = ledger.close();
    findings.sort_by_key(|finding| finding.cause);
    totals::weigh(&view, &mut findings);
    merged::qualify(&view, &mut findings);
    guest::explain(&view, &mut findings);
    known_bugs::annotate(&view, &mut findings);
    let set_aside =
        set_aside.into_iter().map(|(what, packets)| SetAside { what: what.to_owned(), packets });
    let mut report = Report {
        findings,
        notes,
        accounting: Some(Accounting { set_aside: set_aside.collect(), ..Accounting::default() }),
        unchecked: unchecked::of(&view),
        coverage: Some(coverage(&view)),
        ..Report::default()
    };
    report.rank();
    report
}

/// One report on several recordings, whose findings then name their hosts.
pub fn diagnose_all(recordings: &[Recording]) -> Report {
    match recordings {
        [only] => diagnose(only),
        _ => Report::of_hosts(recordings.iter().map(diagnose)),
    }
}

fn coverage(view: &View) -> Coverage {
    let recording = view.recording;
    Coverage {
        host: recording.host.name.clone(),
        kernel: recording.host.kernel.clone(),
        start_unix_s: recording
            .snapshots
            .first()
            .and_then(|first| first.time_us)
            .filter(|_| view.is_live())
            .map(|us| us as f64 / 1e6),
        seconds: view.seconds(),
        namespaces: view.namespaces.iter().filter(|namespace| namespace.label.is_some()).count(),
        devices: view.devices().filter(|(spot, _)| view.device_name(*spot).is_some()).count(),
        traced: view.is_traced(),
    }
}
