//! The fit, against sampled meshes whose faults are known.

mod support;

use dropsleuth_core::report::{Confidence, Finding};
use dropsleuth_probe::mesh::Mesh;
use dropsleuth_probe::wire::Class;
use support::{behind, mesh};

fn label(finding: &Finding) -> String {
    let place = &finding.place;
    match (place.host.as_ref().or(place.site.as_ref()), place.direction, &place.from, &place.to) {
        (Some(name), Some(direction), ..) => format!("{name} {direction:?}"),
        (_, _, Some(from), Some(to)) => format!("{from}>{to}"),
        _ => "everywhere".to_owned(),
    }
}

fn named(mesh: &Mesh) -> Vec<String> {
    let mut labels: Vec<_> = mesh.report().findings.iter().map(label).collect();
    labels.sort();
    labels
}

#[track_caller]
fn always_names(
    nodes: usize,
    per_site: usize,
    expected: &[&str],
    loss: impl Fn(usize, usize, Class) -> f64,
) {
    for seed in 0..20 {
        assert_eq!(named(&mesh(nodes, per_site, 1000, seed, &loss)), expected, "seed {seed}");
    }
}

#[test]
fn an_ingress_and_an_egress_are_named_at_any_rate_and_in_any_class() {
    for rate in [0.01, 0.05, 0.3, 1.0] {
        always_names(5, 1, &["s1 Ingress", "s3 Egress"], |from, to, _| {
            behind(&[(to == 1, rate), (from == 3, rate)])
        });
    }
    always_names(5, 1, &["s1 Ingress", "s3 Egress"], |from, to, class| {
        behind(&[
            (to == 1 && class == Class::Burst, 0.1),
            (from == 3 && class != Class::Small, 1.0),
        ])
    });
}

#[test]
fn both_directions_of_one_site_are_two_faults() {
    always_names(5, 1, &["s2 Egress", "s2 Ingress"], |from, to, _| {
        behind(&[(to == 2, 0.1), (from == 2, 0.02)])
    });
}

#[test]
fn links_are_not_mistaken_for_a_site() {
    always_names(5, 1, &["s0>s4"], |from, to, _| behind(&[((from, to) == (0, 4), 0.05)]));
    always_names(5, 1, &["s0>s4", "s1>s4"], |from, to, _| behind(&[(from < 2 && to == 4, 0.1)]));
}

#[test]
fn a_fault_that_hits_its_paths_unevenly_stays_one() {
    always_names(5, 1, &["s4 Ingress"], |from, to, _| {
        behind(&[(to == 4, 0.1 + 0.03 * from as f64)])
    });
}

#[test]
fn a_node_is_told_from_its_site() {
    always_names(9, 3, &["n4 Ingress", "n7>n0", "s2 Ingress"], |from, to, _| {
        behind(&[(to == 4, 0.05), (to >= 6 && from < 6, 0.05), ((from, to) == (7, 0), 0.2)])
    });
}

#[test]
fn loss_on_all_paths_blames_no_site_and_hides_none() {
    always_names(6, 1, &["everywhere"], |_, _, _| 0.01);
    always_names(6, 1, &["everywhere", "s2 Egress"], |from, _, _| {
        behind(&[(true, 0.005), (from == 2, 0.1)])
    });
}

#[test]
fn a_stray_loss_is_no_fault() {
    let mut mesh = mesh(5, 1, 2000, 0, |_, _, _| 0.0);
    assert!(mesh.loss_rate_ruled_out().is_some_and(|rate| (rate - 3.0 / 2000.0).abs() < 1e-5));
    (mesh.cells[0].lost, mesh.cells[0].failed) = (1, 1);
    let report = mesh.report();
    assert!(report.findings.is_empty() && report.notes[0].contains("1 lost packet"));
    assert_eq!(mesh.loss_rate_ruled_out(), None);
}

#[test]
fn two_sites_cannot_tell_an_egress_from_an_ingress() {
    let report = mesh(2, 1, 1000, 0, |from, _, _| behind(&[(from == 0, 0.1)])).report();
    let [finding] = &report.findings[..] else { panic!("{report:?}") };
    assert_eq!((label(finding).as_str(), finding.confidence), ("s0>s1", Confidence::Possible));
    assert!(finding.summary.contains("into site s1") && finding.summary.contains("out of site s0"));
}

#[test]
fn each_lost_packet_is_in_one_finding() {
    let mesh = mesh(5, 1, 1000, 0, |from, to, _| behind(&[(to == 1, 0.2), (from == 3, 0.1)]));
    let report = mesh.report();
    let booked: u64 = report.findings.iter().filter_map(|finding| finding.packets).sum();
    assert_eq!(booked, mesh.cells.iter().map(|cell| cell.lost).sum::<u64>());
    assert!(report.findings.iter().all(|finding| finding.confidence == Confidence::Likely));
}
