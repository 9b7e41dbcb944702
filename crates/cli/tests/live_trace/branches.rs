//! `--branch`. The ignored tests need kprobes and modules: `scripts/test-kernels.sh` runs them.

use std::path::Path;
use std::{env, fs};

use dropsleuth_lab::{needs_root, traffic, wait_until};

use super::support::dropsleuth;
use super::*;

const KPROBES: &str = "/sys/bus/event_source/devices/kprobe";

/// The one jump with drops, which must have all that were lost.
#[track_caller]
fn singled_out(report: &Value, lost: u64) -> &Value {
    let jumps = items(&report["branches"]["jumps"]);
    assert!(jumps.len() > 2 && lost > 0, "{report:#}");
    assert_eq!(jumps[0]["drops"], lost, "{report:#}");
    assert!(jumps[1..].iter().all(|jump| jump["drops"].as_u64().unwrap_or(0) == 0), "{report:#}");
    assert!(!report["notes"].to_string().contains("jumps account for"), "{report:#}");
    &jumps[0]
}

fn comes_after(jump: &Value, function: &str) -> bool {
    items(&jump["calls_before"]).contains(&function.into())
}

#[test]
fn without_kprobes_it_says_so_and_the_rest_goes_on() {
    needs_root!();
    let (client, server, link) = pair();
    let tracing = Tracing::start([&server], "--json --branch ip_forward");
    traffic::send_udp(&client, link.far.at(9), 3, 10).unwrap();
    let report = tracing.finish().expect_status(1).json();
    assert_eq!(total(&report, "drops"), 3);
    let was_refused = is_unchecked(&report, "branches of ip_forward");
    assert_eq!(was_refused, report["branches"].is_null());
    assert!(was_refused || Path::new(KPROBES).exists());
}

#[test]
#[ignore = "needs kprobes"]
fn a_ring_that_is_really_full_drops_under_its_lock() {
    let (report, lost) =
        trace_fault("tap-queue-full-macvtap", "--json -q --branch tap_handle_frame --every-jump");
    let jump = singled_out(&report, lost);
    assert!(comes_after(jump, "skb_push") && comes_after(jump, "_raw_spin_lock"), "{jump}");
    assert_eq!(jump["taken"].as_u64().unwrap() + jump["not_taken"].as_u64().unwrap(), 500);
    assert!(items(&report["branches"]["jumps"]).iter().any(|jump| jump["drops"].is_null()));
    assert!(is_unchecked(&report, "source lines"), "Debian's modules are stripped");
}

#[test]
#[ignore = "needs kprobes"]
fn kill_9_takes_the_probes_away() {
    dropsleuth(["trace", "--branch", "no_such_function"]).expect_refusal("has no function");
    let netns = Netns::new("idle").unwrap();
    let Tracing(mut child) = Tracing::start([&netns], "--json --branch ip_forward");
    let programs = attached_programs(child.id());
    assert!(programs.len() > 4, "{programs:?}");
    child.kill().unwrap();
    child.wait().unwrap();
    wait_until("the programs are gone", || Ok(!programs.iter().any(|&id| is_loaded(id)))).unwrap();
}

#[test]
#[ignore = "needs scripts/racy-tap.sh"]
fn the_macvtap_race_drops_at_the_early_check() {
    let module = env::var("DROPSLEUTH_RACY_TAP").expect("scripts/racy-tap.sh sets this");
    let arguments = format!("--json -q --branch tap_handle_frame --debug-info {module}");
    let (report, lost) = trace_fault("tap-phantom-full", &arguments);
    let jump = singled_out(&report, lost);
    assert!(!comes_after(jump, "skb_push") && !comes_after(jump, "_raw_spin_lock"), "{jump}");

    let source = fs::read_to_string(Path::new(&module).with_file_name("tap.c")).unwrap();
    let line = source.lines().position(|line| line.contains("__ptr_ring_full")).unwrap() + 1;
    let outermost = items(&jump["source"]).last().unwrap();
    assert_eq!(*outermost, format!("tap.c:{line} (tap_handle_frame)"));
}
