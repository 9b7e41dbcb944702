//! An agent of a later version, whose cause, kind of incident, keys and metrics this one lacks.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use dropsleuth_agent::time;
use serde_json::json;

use crate::servers::{host, timeline_total};
use crate::support::{Outcome, command};

pub const CAUSE: &str = "ipv9-label-expired";
const KIND: &str = "flapping";
const SUMMARY: &str = "The labels of 70 packets had expired.";
const METRICS: &str = "dropsleuth_labels_total{age=\"old\"} 3\n\
    dropsleuth_info{arch=\"riscv\",drivers=\"ice\",version=\"9.0.0\"} 1\n";
const MOST_REQUESTS: usize = 16;

/// Its address.
fn newer_agent() -> String {
    let now = time::seconds(time::now()).floor();
    let report = json!({
        "schema": 1,
        "labels": [{"age": "old"}],
        "findings": [{
            "cause": CAUSE, "severity": "loss", "confidence": "confirmed", "packets": 70,
            "place": {"device": "eth0", "label": 5}, "summary": SUMMARY, "age_ms": {"max": 9},
            "evidence": [], "remedies": [{"text": "Renew them.", "cost": 1}], "next_steps": [],
        }],
        "unchecked": [{"what": "labels", "needs": "tracing", "causes": [CAUSE]}],
        "window": {
            "since_unix_s": now - 60.0, "until_unix_s": now, "watched_s": 60, "zone": "UTC",
            "first_step_unix_s": now - 60.0, "step_s": 30, "steps": 2,
        },
        "series": [{"cause": CAUSE, "device": "eth0", "label": 5, "packets": [30, 40]}],
        "incidents": [{
            "kind": "new", "cause": CAUSE, "device": "eth0", "label": 5, "packets": 70,
            "start_unix_s": now - 50.0, "end_unix_s": now, "ongoing": true, "usual_per_minute": 0,
        }, {
            "kind": KIND, "cause": CAUSE, "device": "eth1", "packets": 9,
            "start_unix_s": now - 40.0, "end_unix_s": now, "ongoing": true, "usual_per_minute": 0,
        }],
        "changes": [],
    })
    .to_string();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(MOST_REQUESTS) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let body = if head[0].starts_with("GET /metrics") { METRICS } else { &report };
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    address
}

/// Checks the text, the page and the finding, and gives the JSON.
fn shown_by(arguments: &[&str], also: &str) -> serde_json::Value {
    let run = |more: &[&str]| {
        let mut command = command(arguments);
        Outcome::of(command.args(more).env_remove("DROPSLEUTH_TOKEN")).expect_status(1)
    };
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.html");
    let text = run(&["--html", page.to_str().unwrap()]).stdout;
    for shown in [text, std::fs::read_to_string(page).unwrap(), run(&["--redact"]).stdout] {
        for part in [CAUSE, SUMMARY, "Renew them.", also] {
            assert!(shown.contains(part), "no {part} in {shown}");
        }
    }
    let json = run(&["--json"]).json();
    assert_eq!(json["findings"][0]["cause"], CAUSE);
    assert_eq!(json["findings"][0]["packets"], 70);
    json
}

#[test]
fn history_shows_an_unknown_cause_as_it_is() {
    let json = shown_by(&["history", "--agent", &newer_agent()], "lost at eth0 for the first time");
    assert_eq!([&json["series"][0]["cause"], &json["incidents"][0]["cause"]], [CAUSE; 2]);
}

#[test]
fn history_shows_an_unknown_kind_of_incident_as_it_is() {
    let json = shown_by(&["history", "--agent", &newer_agent()], "lost at eth1 (flapping)");
    assert_eq!([&json["incidents"][0]["kind"], &json["incidents"][1]["kind"]], ["new", KIND]);
}

#[test]
fn fleet_counts_an_unknown_cause_as_loss() {
    let list = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&list, format!("web-1 {}\n", newer_agent())).unwrap();
    let arguments = ["fleet", "--agents", list.path().to_str().unwrap()];
    let json = shown_by(&arguments, "1 losing packets, 0 missing");
    let host = host(&json, "web-1");
    assert_eq!((&host["causes"], timeline_total(host)), (&json!({CAUSE: 70}), 70));
    assert_eq!(host["traits"]["driver"], json!(["ice"]));
}
