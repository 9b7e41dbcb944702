//! The flight record under damage, limits and a disk that refuses.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use dropsleuth_core::report::Cause;

use super::*;
use crate::recorder::segment::{self, Flaw};

/// Three segments, with 1, 20 and 300 lost packets.
fn three_segments() -> Rig {
    let mut rig = Rig::new();
    for packets in [1, 20, 300] {
        rig.ticks(2);
        rig.overrun(packets);
        rig.ticks(1);
        rig.start();
    }
    rig.agent = None;
    rig
}

#[test]
fn any_flipped_byte_is_noticed_and_any_cut_keeps_what_came_before() {
    let whole = fs::read(&three_segments().segments()[1]).unwrap();
    let read = |bytes: &[u8]| {
        let mut records = 0;
        (segment::read(bytes, |_| records += 1), records)
    };
    assert_eq!(read(&whole), (Ok(()), 4));
    let mut clean_ends = Vec::new();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        assert!(read(&flipped).0.is_err(), "flip at {at}");
        match read(&whole[..at]) {
            (Ok(()), records) => clean_ends.push(records),
            (flaw, records) => assert_eq!((flaw, records), (Err(Flaw::Torn), clean_ends.len())),
        }
    }
    assert_eq!(clean_ends, [1, 2, 3]);
}

#[test]
fn a_damaged_segment_costs_only_itself_and_says_so() {
    let rig = three_segments();
    let path = &rig.segments()[1];
    let whole = fs::read(path).unwrap();
    let mut newer = whole.clone();
    newer[20] = 2;
    let harms = [
        (&whole[..whole.len() - 3], "cut short"),
        (&[][..], "cut short"),
        (&[0xa5; 4096][..], "corrupt"),
        (&newer[..], "newer dropsleuth (format 2"),
    ];
    for (bytes, words) in harms {
        fs::write(path, bytes).unwrap();
        let history = rig.history();
        assert_eq!(losses(&history), [(Cause::NIC_RING_OVERFLOW, 301)]);
        let gaps = &history.report.unchecked;
        assert!(
            gaps.iter().any(|gap| gap.what.contains(words) && gap.what.contains("00000002")),
            "{gaps:?}"
        );
    }
}

#[test]
fn the_record_stays_within_its_size_and_keeps_the_newest() {
    let mut rig = Rig::new();
    rig.config.recorder.max_size = 20_000;
    rig.start();
    for _ in 0..1000 {
        rig.no_listener(1);
        rig.ticks(1);
        let size: u64 = rig.segments().iter().map(|path| fs::metadata(path).unwrap().len()).sum();
        assert!(size <= 20_000);
    }
    assert_eq!(losses(&rig.window(900, 1000).history), [(Cause::UDP_NO_LISTENER, 100)]);
    assert_eq!(rig.window(0, 100).history.window.watched_s, 0.0);
}

#[test]
fn old_segments_expire_and_other_files_are_left_alone() {
    let mut rig = three_segments();
    let other = rig.folder.path().join("notes.segment");
    fs::write(&other, "mine").unwrap();
    let old = rig.segments();
    rig.tick_after(13 * 24 * 3600);
    rig.start();
    assert!(old.iter().all(|path| path.exists()));
    rig.overrun(7);
    rig.tick_after(2 * 24 * 3600);
    assert!(!old.iter().any(|path| path.exists()) && other.exists());
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

#[test]
fn the_record_is_private_also_when_it_was_not() {
    let mut rig = three_segments();
    rig.start();
    rig.agent.take().unwrap().finish();
    let folder = rig.folder.path().to_owned();
    let files = || fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    assert!(folder.join(folder::BASELINES).exists() && files().all(|file| mode(&file) == 0o600));
    for path in files().chain([folder.clone()]) {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    rig.start();
    assert!(mode(&folder) == 0o700 && files().all(|file| mode(&file) == 0o600));

    fs::create_dir(folder.join("another program's")).unwrap();
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    rig.start();
    assert_eq!(mode(&folder), 0o755);
}

#[test]
fn nothing_is_written_through_a_link() {
    let (mut rig, elsewhere) = (Rig::new(), tempfile::tempdir().unwrap());
    let (victim, link) = (elsewhere.path().join("victim"), elsewhere.path().join("link"));
    fs::write(&victim, "mine").unwrap();
    fs::set_permissions(&victim, PermissionsExt::from_mode(0o644)).unwrap();
    for name in [folder::BASELINES, "baselines-v1.new", "00000000-1.segment"] {
        symlink(&victim, rig.folder.path().join(name)).unwrap();
    }
    rig.start();
    rig.agent.take().unwrap().finish();
    assert_eq!((fs::read(&victim).unwrap(), mode(&victim)), (b"mine".to_vec(), 0o644));
    assert!(!rig.folder.path().join(folder::BASELINES).is_symlink());

    symlink(rig.folder.path(), &link).unwrap();
    for path in [link.clone(), link.join("")] {
        assert!(format!("{:#}", folder::claim(&path).unwrap_err()).contains("symbolic link"));
    }
}

#[test]
fn a_time_that_is_not_on_record_has_no_verdict() {
    let mut rig = Rig::new();
    rig.ticks(10);
    rig.agent = None;
    rig.ticks(100);
    let heading = rig.window(20, 90).history.report.inconclusive.unwrap();
    assert!(
        heading.ends_with("14:00:20 to 2026-03-01 14:01:30 UTC is not on record."),
        "{heading}"
    );
    assert_eq!(rig.window(0, 10).history.report.inconclusive, None);
}

#[test]
fn a_segment_deleted_under_the_agent_is_replaced() {
    let mut rig = Rig::new();
    fs::remove_file(&rig.segments()[0]).unwrap();
    rig.ticks(1);
    rig.overrun(8);
    rig.ticks(1);
    assert_eq!(losses(&rig.history()), [(Cause::NIC_RING_OVERFLOW, 8)]);
}

#[test]
fn loss_adds_up_over_the_segments_of_a_week() {
    let mut rig = Rig::new();
    for _ in 0..7 * 24 * 6 {
        rig.no_listener(3);
        rig.tick_after(600);
    }
    let history = rig.history();
    assert_eq!(losses(&history), [(Cause::UDP_NO_LISTENER, 3024)]);
    assert!(rig.segments().len() > 160 && history.window.gaps_unix_s.is_empty());
}

/// Recorded from a real host by the first release, and never to be made again.
#[test]
fn a_version_1_segment_still_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/version-1");
    let query = Query::new(Moment::At(0), Moment::Ago(0), 4_000_000_000 * SECOND).unwrap();
    let history = history::read(&folder, query).unwrap().history;
    assert_eq!(
        losses(&history),
        [
            (Cause::UDP_RCVBUF_OVERFLOW, 486),
            (Cause::QDISC_DROP, 357),
            (Cause::OTHER_KERNEL_DROP, 33),
            (Cause::UDP_NO_LISTENER, 390)
        ]
    );
    assert_eq!(history.report.findings[0].place.process.as_deref(), Some("python3"));
    assert_eq!((history.incidents.len(), history.changes.len()), (3, 1));
    assert!(history.window.damaged.is_empty());
}
