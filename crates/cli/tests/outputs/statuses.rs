//! A run that checked nothing says so, and ends with status 2.

use std::os::unix::process::CommandExt;

use super::*;

const NOBODY: u32 = 65534;

#[track_caller]
fn expect_nothing_checked(outcome: Outcome) {
    let printed = outcome.expect_status(2).stdout;
    assert!(printed.contains("Nothing was checked") && !printed.contains("No loss"), "{printed}");
}

#[test]
fn a_trace_or_a_diagnosis_without_the_rights_checked_nothing() {
    needs_root!();
    let (alone, other) = (Netns::new("alone").unwrap(), Netns::new("other").unwrap());
    for line in [
        "trace --netns /proc/self/ns/net".to_owned(),
        "trace --netns /proc/self/ns/net --json-lines".to_owned(),
        format!("diagnose --netns {}", other.name()),
    ] {
        // The checkout may be out of an ordinary user's reach.
        let mut as_nobody = std::process::Command::new("/proc/self/fd/0");
        as_nobody.args(line.split(' ')).args(["--", "true"]).uid(NOBODY).gid(NOBODY);
        as_nobody.stdin(fs::File::open(support::BINARY).unwrap());
        expect_nothing_checked(alone.enter(|| Ok(Outcome::of(&mut as_nobody))).unwrap());
    }
}

#[test]
fn captures_of_nothing_checked_nothing() {
    needs_root!();
    let (files, netns) = (Files::new(), Netns::new("silent").unwrap());
    netns
        .ip("link add v0 type veth peer v1\nlink set v0 addrgenmode none\nlink set v1 addrgenmode none")
        .unwrap();
    netns.ip("link set v0 up\nlink set v1 up").unwrap();
    let capture =
        format!("dropsleuth capture --at {0}:v0 --at {0}:v1 --out caps -- true", netns.name());
    for line in [&capture, "dropsleuth pcap caps/*", "dropsleuth pcap caps/1-*"] {
        expect_nothing_checked(shell(&files, line));
    }
}

#[test]
fn a_command_that_hangs_or_never_works_is_neither_good_nor_bad() {
    needs_root!();
    let (files, netns) = (Files::new(), Netns::new("hung").unwrap());
    netns.ip("link add nic numrxqueues 2 numtxqueues 2 type veth peer wire").unwrap();
    let run =
        |line: &str| shell(&files, &format!("dropsleuth {}", line.replace("NS", netns.name())));
    let queues = "bisect queues --yes --state-dir state --no-trace --nic NS:nic";
    expect_nothing_checked(run(&format!("{queues} -- false")));
    expect_nothing_checked(run(&format!("{queues} -d 100ms -- sleep 60")));
    run("bisect offloads --yes --state-dir state --at NS:nic --timeout 50ms -- sleep 60")
        .expect_refusal("proves nothing");
    run("diagnose --no-trace --netns NS --fail-on tap-queue-full -d 100ms -- sleep 60")
        .expect_status(125);
}
