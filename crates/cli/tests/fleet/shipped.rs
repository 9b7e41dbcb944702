//! The files under packaging/.

use std::process::Command;

use serde_json::Value;

use crate::support::Outcome;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging");

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{PACKAGING}/{path}")).unwrap()
}

/// With values in place of Grafana's variables.
pub fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("grafana/dropsleuth.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let variables =
        [("$__rate_interval", "5m"), ("$__range", "1h"), ("$instance", ".*"), ("$job", ".*")];
    let fill = |query: &Value| {
        let query = query["expr"].as_str().unwrap().to_owned();
        variables.iter().fold(query, |query, (name, value)| query.replace(name, value))
    };
    queries.map(fill).collect()
}

/// Every metric that the rules and the dashboard use is on this page of an agent.
pub fn assert_served(page: &str) {
    let text = read("prometheus/alerts.yml") + &dashboard_queries().join(" ");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("dropsleuth_")) {
        assert!(page.contains(&format!("# TYPE {name} ")), "the agent has no {name}");
    }
}

#[test]
fn the_alerts_fire_when_they_should_and_only_then() {
    for check in ["test rules alerts.test.yml", "check config --syntax-only prometheus.yml"] {
        let mut promtool = Command::new("promtool");
        promtool.args(check.split(' ')).current_dir(format!("{PACKAGING}/prometheus"));
        Outcome::of(&mut promtool).expect_status(0);
    }
}

#[test]
fn no_shipped_file_sends_the_token_in_clear() {
    for job in ["prometheus/prometheus.yml", "kubernetes/scrape.yml"] {
        assert!(read(job).contains("scheme: https"), "{job}");
    }
    assert!(read("kubernetes/daemonset.yaml").contains("--tls-cert"));
}
