//! Each verdict on a tap's reader, and its nearest miss.

use crate::causes::prelude::*;
use crate::model::*;
use crate::view::ReaderVerdict::{self, *};

const SECOND: u64 = 1_000_000;
const READER: u32 = 4121;

/// One second: packets read and dropped, the reader's state, and its percent running and waiting.
type Second = (u64, u64, char, u64, u64);

fn task(pid: u32, name: &str, cpu: u32, (.., state, ran, waited): Second) -> Task {
    let thread = Thread {
        tid: pid,
        name: name.into(),
        state: Some(state),
        affinity: Some(CpuSet::from_iter([cpu])),
        last_cpu: Some(cpu),
        cpu_us: Some(ran * SECOND / 100),
        wait_us: Some(waited * SECOND / 100),
        ..Thread::default()
    };
    let process = Process { pid, name: name.into(), state: Some(state) };
    Task { process, threads: vec![thread], ..Task::default() }
}

fn recording(seconds: &[Second], runs: Option<(u64, u64)>) -> Recording {
    let dropped = seconds.iter().map(|second| second.1).sum();
    let scene =
        Scene::traced().device("tap0", Some("tun")).link("tx_dropped", dropped).with(|tap| {
            tap.txqueuelen = Some(1000);
            tap.holder = Some(Process { pid: READER, name: "qemu".into(), state: Some('S') });
        });
    let runs =
        runs.map(|(runs, longest_run)| RingDrops { runs, longest_run, ..Default::default() });
    let scene = scene.drops("FULL_RING", "tun_net_xmit", dropped).tally(|tally| tally.ring = runs);
    let mut recording = scene.build();
    let reading = |&second: &Second| Snapshot {
        machine: Some(Machine {
            interval_us: Some(SECOND),
            taps: vec![TapTraffic { netns: 7, ifindex: 1, passed: second.0, dropped: second.1 }],
            tasks: vec![
                task(READER, "qemu", 3, second),
                task(70, "backup", 3, (0, 0, 'R', second.4, 0)),
                task(71, "elsewhere", 5, (0, 0, 'R', 100, 0)),
            ],
            ..Machine::default()
        }),
        ..Snapshot::default()
    };
    recording.snapshots.splice(1..1, seconds.iter().map(reading));
    recording
}

fn judge(recording: &Recording) -> ReaderVerdict {
    View::new(recording).reader_verdict(Spot { netns: 0, device: Some(0) })
}

fn verdict(seconds: &[Second]) -> ReaderVerdict {
    judge(&recording(seconds, None))
}

#[test]
fn a_reader_that_takes_nothing_is_stopped_whatever_else_it_does() {
    let not_reading = Stopped { by_signal: false };
    assert_eq!(verdict(&[(0, 400, 'S', 0, 0)]), not_reading);
    assert_eq!(verdict(&[(0, 400, 'S', 1, 30)]), not_reading);
    assert_eq!(verdict(&[(0, 400, 'R', 50, 50)]), not_reading);
    let hung = (0, 900, 'S', 0, 0);
    assert_eq!(verdict(&[(5000, 100, 'S', 20, 0), hung, hung, (9000, 0, 'S', 9, 0)]), not_reading);
    let resumed = [(0, 400, 'T', 0, 0), (1000, 0, 'S', 5, 0)];
    assert_eq!(verdict(&resumed), Stopped { by_signal: true });
}

#[test]
fn a_starved_reader_is_reported_with_the_competitor_on_its_cpu() {
    for seconds in [[(900, 400, 'R', 30, 61); 2], [(0, 400, 'R', 0, 61); 2]] {
        let recording = recording(&seconds, None);
        let Starved { competitors, .. } = judge(&recording) else { panic!("not starved") };
        assert_eq!(competitors.iter().map(|c| c.process.pid).collect::<Vec<_>>(), [70]);
        let finding = &crate::diagnose(&recording).findings[0];
        assert!(finding.summary.contains("starved of CPU by backup (pid 70)"), "{finding:#?}");
    }
    // It queued for the CPU after each long sleep, but the sleeps lost the packets.
    assert_eq!(verdict(&[(400, 4000, 'S', 3, 17); 3]), Unknown);
    // It waited, but at another time than the loss.
    let earlier = [(900, 0, 'R', 30, 70), (5000, 400, 'S', 5, 1)];
    assert_eq!(verdict(&earlier), Burst { packets: 1400 });
}

#[test]
fn throttling_is_told_from_competition_although_both_are_waiting() {
    let mut recording = recording(&[(900, 400, 'R', 20, 80)], None);
    let quota = Quota { throttled_us: Some(SECOND * 8 / 10), ..Quota::default() };
    recording.snapshots[1].machine.as_mut().unwrap().tasks[0].quotas.push(quota.clone());
    assert_eq!(judge(&recording), Throttled { quota, share: 0.8 });
}

#[test]
fn a_reader_that_runs_all_the_time_is_saturated() {
    assert!(matches!(verdict(&[(90_000, 400, 'R', 97, 2); 3]), Saturated { .. }));
    assert_eq!(verdict(&[(90_000, 400, 'R', 60, 2); 3]), Unknown);
}

#[test]
fn bursts_are_told_from_a_reader_that_is_steadily_too_slow() {
    let idle = [(5000, 1500, 'S', 5, 0); 4];
    assert_eq!(judge(&recording(&idle, Some((20, 300)))), Burst { packets: 1300 });
    assert_eq!(judge(&recording(&idle, Some((1, 6000)))), Unknown);
    assert_eq!(judge(&recording(&idle, Some((400, 20)))), Unknown);
}

#[test]
fn counters_alone_leave_a_macvtap_between_a_full_ring_and_the_race() {
    let scene = Scene::pasted().device("macvtap2", Some("macvtap")).link("rx_packets", 4_140_032);
    let report = crate::diagnose(&scene.link("rx_dropped", 152).link("rx_errors", 152).build());
    let [finding] = &report.findings[..] else { panic!("{report:#?}") };
    assert_eq!((finding.cause, finding.confidence), (Cause::TAP_QUEUE_FULL, Confidence::Possible));
    assert!(finding.summary.contains("tap-phantom-full"), "{}", finding.summary);
    assert!(finding.next_steps[0].command.as_ref().unwrap().contains("dropsleuth diagnose"));
}

#[test]
fn a_stall_and_the_race_on_one_macvtap_keep_their_own_counts() {
    let scene = Scene::traced().device("mvt0", Some("macvtap")).link("rx_dropped", 430);
    let scene = scene.drops("FULL_RING", "tap_handle_frame", 400).ring(500, 500);
    let scene = scene.drops("FULL_RING", "tap_handle_frame", 30).ring(2, 500);
    let report = crate::diagnose(&scene.build());
    let found: Vec<_> = report.findings.iter().map(|found| (found.cause, found.packets)).collect();
    assert_eq!(found, [(Cause::TAP_QUEUE_FULL, Some(400)), (Cause::TAP_PHANTOM_FULL, Some(30))]);
}
