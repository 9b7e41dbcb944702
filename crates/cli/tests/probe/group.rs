//! `mesh` and `halo`.

use dropsleuth_core::report::Direction::{Egress, Ingress};
use dropsleuth_lab::{Family, needs_root};
use tempfile::NamedTempFile;

use crate::network::*;

struct Sites {
    star: Star,
    servers: Vec<Serving>,
    list: NamedTempFile,
}

impl Sites {
    /// The last host serves nothing and is not on the list.
    fn new(family: Family, peers: u8) -> Self {
        let star = Star::new(family, peers + 1);
        let peers = &star.hosts[..peers.into()];
        let lines = peers
            .iter()
            .enumerate()
            .map(|(index, host)| format!("node{index} {} site{index}\n", host.address));
        let list = NamedTempFile::new().unwrap();
        std::fs::write(&list, lines.collect::<String>()).unwrap();
        Self { servers: peers.iter().map(|host| host.serve(TOKEN)).collect(), star, list }
    }

    fn line(&self, kind: &str) -> String {
        format!("{kind} --peers {} --duration 2s --json", self.list.path().display())
    }
}

#[test]
fn a_bad_ingress_and_a_bad_egress_are_named_whatever_they_lose() {
    needs_root!();
    let sites = Sites::new(Family::V4, 5);
    for (caller, matched, classes) in [
        (0, "numgen random mod 100 < 15", &["small", "full", "burst"][..]),
        (5, "meta length > 1400", &["full", "burst"]),
        (1, "meta length > 1500", &["burst"]),
    ] {
        let rules = [format!("oifname to1 {matched}"), format!("iifname to3 {matched}")];
        drop_at(&sites.star.router, "forward", &[&rules[0], &rules[1]]);
        let outcome = sites.star.hosts[caller].probe(TOKEN, &sites.line("mesh")).expect_status(1);
        let report = outcome.report();
        let places = report
            .findings
            .iter()
            .map(|finding| (finding.place.site.as_deref(), finding.place.direction));
        let mut places: Vec<_> = places.collect();
        places.sort();
        assert_eq!(
            places,
            [(Some("site1"), Some(Ingress)), (Some("site3"), Some(Egress))],
            "{matched}"
        );
        let json = outcome.json();
        for cell in json["cells"].as_array().unwrap().iter().filter(|cell| cell["lost"] != 0) {
            assert!(cell["to"] == "node1" || cell["from"] == "node3", "{matched}: {cell}");
            assert!(classes.contains(&cell["class"].as_str().unwrap()), "{matched}: {cell}");
        }
    }
}

#[test]
fn dead_peers_are_unreachable_and_the_rest_goes_on() {
    needs_root!();
    let mut sites = Sites::new(Family::V6, 5);
    sites.servers.pop();
    let running = sites.star.hosts[5].start(TOKEN, &sites.line("mesh"));
    sites.star.hosts[5].wait_for_connections(4);
    sites.servers.pop();
    let json = finish(running).expect_status(0).json();
    let mut names: Vec<_> =
        json["unreachable"].as_array().unwrap().iter().map(|peer| peer["name"].as_str()).collect();
    names.sort();
    assert_eq!(names, [Some("node3"), Some("node4")]);
    let cells = json["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 3 * 2 * 3);
    assert!(cells.iter().all(|cell| cell["lost"] == 0));

    sites.star.hosts[5].probe(None, &sites.line("mesh")).expect_refusal("DROPSLEUTH_TOKEN");
    sites.star.hosts[5]
        .probe(Some("the wrong token"), &sites.line("halo"))
        .expect_refusal("another token");
}

#[test]
fn halo_counts_the_rules_drops_and_expects_worse_on_more_ranks() {
    needs_root!();
    let sites = Sites::new(Family::V4, 4);
    let clean = sites.star.hosts[0].probe(TOKEN, &sites.line("halo")).expect_status(0).json();
    assert_eq!(clean["probe"]["stalls"], 0);

    // The first 32 messages are the warm-up.
    drop_at(&sites.star.router, "forward", &["meta length 1076 numgen inc mod 1000000000 48-49"]);
    let halo =
        sites.star.hosts[0].probe(TOKEN, &sites.line("halo")).expect_status(1).json()["probe"]
            .clone();
    assert_eq!((dropped(&sites.star.router), &halo["stalls"]), (2, &2.into()));
    assert!(halo["worst_wait_us"]["max"].as_f64().unwrap() > 195e3);
    let efficiency = |of: &serde_json::Value| of["efficiency"].as_f64().unwrap();
    assert!(
        efficiency(&halo) < 0.93
            && efficiency(&halo["projection"][4]) < efficiency(&halo["projection"][0])
    );
}
