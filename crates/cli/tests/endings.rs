//! A closed pipe, a full disk and Ctrl-C end cleanly, and spare the files that were there.

mod support;

use std::fs::{self, File};
use std::process::Stdio;

use dropsleuth_lab::{Netns, needs_root, wait_until};
use dropsleuth_packets::file::Reader;
use rustix::process::{Pid, Signal, kill_process};
use support::files::{Files, SmallDisk};
use support::{Outcome, command, dropsleuth};

const PASTE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pastes/tap-tx-dropped.txt");

/// Commands that print without root, each with its status.
const PRINTING: &[(&[&str], i32)] = &[
    (&["analyze", PASTE], 1),
    (&["analyze", PASTE, "--json"], 1),
    (&["diff", PASTE, PASTE], 0),
    (&["explain"], 0),
    (&["lab", "list"], 0),
    (&["completions", "zsh"], 0),
];

#[test]
fn a_closed_pipe_changes_no_status_and_says_nothing() {
    for (arguments, status) in PRINTING {
        let (_, closed) = std::io::pipe().map(|(reader, writer)| (drop(reader), writer)).unwrap();
        let outcome = Outcome::of(command(*arguments).stdout(closed)).expect_status(*status);
        assert_eq!(outcome.stderr, "", "{arguments:?}");
    }
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    for (arguments, _) in PRINTING {
        let full = File::options().write(true).open("/dev/full").unwrap();
        Outcome::of(command(*arguments).stdout(full)).expect_refusal("No space left");
    }
}

#[test]
fn a_full_disk_leaves_the_old_file_and_nothing_else() {
    needs_root!();
    let (disk, files) = (SmallDisk::new(), Files::new());
    let (old, recording) = (disk.path().join("old"), files.path("recording"));
    dropsleuth(["analyze", PASTE, "--save", &recording]).expect_status(1);
    for arguments in [
        &["analyze", PASTE, "--html"][..],
        &["analyze", PASTE, "--save"],
        &["diff", PASTE, PASTE, "--html"],
        &["tune", "plan", "--from", &recording, "--out"],
    ] {
        Outcome::of(command(arguments).arg(&old));
        let good = fs::read(&old).unwrap();
        disk.fill(0);
        Outcome::of(command(arguments).arg(&old)).expect_refusal("No space left");
        assert_eq!(fs::read(&old).unwrap(), good, "{arguments:?}");
        assert_eq!(fs::read_dir(disk.path()).unwrap().count(), 2, "{arguments:?}");
        [&old, &disk.path().join("filler")].iter().try_for_each(fs::remove_file).unwrap();
    }
}

const EARLIER_CAPTURE: &[u8] = b"\n\r\r\ngood";

/// `trace --write`, of a namespace that drops `count` large datagrams and then waits for `linger`.
fn trace_into(
    path: &std::path::Path,
    netns: &Netns,
    count: u32,
    linger: u32,
) -> std::process::Command {
    netns.run("ip link set lo up").unwrap();
    let load = format!(
        "for _ in {{1..{count}}}; do printf %1000s >/dev/udp/127.0.0.1/9; sleep 0.02; done
        exec sleep {linger}"
    );
    let mut trace =
        command(["trace", "--port", "9", "--protocol", "udp", "--netns", netns.name(), "-w"]);
    trace.arg(path).args([
        "--snaplen",
        "1600",
        "--",
        "ip",
        "netns",
        "exec",
        netns.name(),
        "bash",
        "-c",
        &load,
    ]);
    trace
}

/// Fails on a file that ends inside a packet.
fn packets_in(path: &std::path::Path) -> anyhow::Result<usize> {
    let (mut reader, mut count) = (Reader::new(File::open(path)?)?, 0);
    while reader.next_frame()?.is_some() {
        count += 1;
    }
    Ok(count)
}

#[test]
fn a_trace_that_fills_the_disk_keeps_whole_packets_beside_the_earlier_capture() {
    needs_root!();
    let (disk, netns) = (SmallDisk::new(), Netns::new("full").unwrap());
    let old = disk.path().join("drops.pcapng");
    fs::write(&old, EARLIER_CAPTURE).unwrap();
    disk.fill(16 << 10);
    Outcome::of(&mut trace_into(&old, &netns, 60, 0)).expect_refusal("No space left");
    assert_eq!(fs::read(&old).unwrap(), EARLIER_CAPTURE);
    assert!(packets_in(&old.with_extension("pcapng.partial")).unwrap() < 16);
}

#[test]
fn ctrl_c_completes_a_trace_which_only_then_replaces_the_earlier_capture() {
    needs_root!();
    let (folder, netns) = (tempfile::tempdir().unwrap(), Netns::new("ctrl-c").unwrap());
    let old = folder.path().join("drops.pcapng");
    let partial = old.with_extension("pcapng.partial");
    fs::write(&old, EARLIER_CAPTURE).unwrap();
    let mut trace = trace_into(&old, &netns, 3, 60);
    let child = trace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("it has saved them", || Ok(packets_in(&partial).is_ok_and(|it| it == 3))).unwrap();
    assert_eq!(fs::read(&old).unwrap(), EARLIER_CAPTURE);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    Outcome::from(child.wait_with_output().unwrap()).expect_status(1);
    assert_eq!((packets_in(&old).unwrap(), partial.exists()), (3, false));
}
