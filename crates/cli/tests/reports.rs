//! Public reports of loss get the verdicts in `expected.json`, which are model-labelled.

mod support;

use dropsleuth_core::report::{Cause, Confidence};
use serde::Deserialize;
use support::dropsleuth;

const REPORTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/snapshots/reports");

#[derive(Deserialize)]
struct Expected {
    kind: String,
    causes: Vec<Cause>,
    packets: Option<Vec<u64>>,
}

#[test]
fn every_report_gets_its_expected_verdict() {
    let text = std::fs::read(format!("{REPORTS}/expected.json")).unwrap();
    let all: std::collections::BTreeMap<String, Expected> = serde_json::from_slice(&text).unwrap();
    for (name, expected) in all {
        let report = dropsleuth(["analyze", "--json", &format!("{REPORTS}/{name}")]).report();
        let (named, others): (Vec<_>, Vec<_>) =
            report.findings.iter().partition(|finding| expected.causes.contains(&finding.cause));
        let first = named.first().unwrap_or_else(|| panic!("{name}: {report:#?}"));
        assert!(others.iter().all(|other| other.confidence != Confidence::Confirmed), "{name}");
        let lost: u64 = named.iter().filter_map(|finding| finding.packets).sum();
        assert!(expected.packets.is_none_or(|right| right.contains(&lost)), "{name}: {lost}");
        let is_right = match expected.kind.as_str() {
            "cause" => report.has_loss() && !first.remedies.is_empty(),
            "harmless" => !report.has_loss(),
            _ => first.confidence != Confidence::Confirmed && !first.next_steps.is_empty(),
        };
        assert!(is_right, "{name}: {report:#?}");
    }
}
