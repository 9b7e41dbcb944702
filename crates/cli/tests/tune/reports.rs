//! Plans from JSON reports, which may come from anywhere.

use super::*;

/// Of a fleet in which this host is listed as `edge`.
fn plan_for(cause: &str, host: &str, setting: &Value) -> Value {
    let here = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let finding = json!({
        "cause": cause, "severity": "loss", "confidence": "likely", "place": {"host": host},
        "summary": "", "evidence": [], "next_steps": [],
        "remedies": [{"text": "Raise it.", "command": "true", "settings": [setting]}],
    });
    let hosts = json!([{"host": "edge", "hostname": here.trim()}]);
    let desk = Desk::new();
    let report = json!({"schema": 1, "findings": [finding], "hosts": hosts});
    std::fs::write(desk.file("report"), report.to_string()).unwrap();
    desk.tune("plan --from report --json").expect_status(0).json()
}

#[test]
fn only_what_a_plan_may_hold_and_only_for_this_host_becomes_a_step() {
    const CAUSE: &str = "listen-queue-overflow";
    let now = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
    let now: u64 = now.trim().parse().unwrap();
    let raise = json!({"setting": "net.core.somaxconn", "new": now + 1});
    let step = &plan_for(CAUSE, "edge", &raise)["steps"][0];
    assert_eq!([&step["old"], &step["new"]], [now, now + 1]);

    let unlisted = json!({"setting": "kernel.core_pattern", "old": 1, "new": 2});
    let astray = json!({"setting": "txqueuelen", "device": "../x", "old": 1, "new": 2});
    let gone = json!({"setting": "txqueuelen", "device": "no-such-tap", "new": 2});
    for (cause, host, setting, text) in [
        (CAUSE, "core", &raise, "On core: Raise it."),
        ("of-a-newer-version", "edge", &raise, "Raise it."),
        (CAUSE, "edge", &unlisted, "Raise it."),
        (CAUSE, "edge", &astray, "Raise it."),
        (CAUSE, "edge", &gone, "Raise it."),
    ] {
        let plan = plan_for(cause, host, setting);
        assert_eq!((&plan["steps"], &plan["manual"][0]["text"]), (&json!([]), &json!(text)));
    }
}

#[test]
fn other_files_are_refused() {
    let desk = Desk::new();
    desk.write_plan(json!([]));
    desk.tune("plan --from plan").expect_refusal("nor a whole report");
}
