//! Setting the clock deletes nothing and changes no count.

use std::fs;

use dropsleuth_core::report::Cause;

use super::*;
use crate::time::{DAY, HOUR, MINUTE};

const STEPS: [i64; 6] = [
    -400 * DAY as i64,
    -2 * HOUR as i64,
    -20 * SECOND as i64,
    20 * SECOND as i64,
    2 * HOUR as i64,
    400 * DAY as i64,
];

impl Rig {
    fn set_clock(&mut self, step: i64) {
        self.host.time_us = self.now().checked_add_signed(step);
        self.clock.booted_us += step;
    }

    /// Loses packets in the middle of a minute.
    fn lose(&mut self, packets: u64) {
        self.ticks(30);
        self.overrun(packets);
        self.ticks(30);
    }

    fn last(&self, span: u64) -> History {
        self.replay(Moment::Ago(span), Moment::Ago(0)).history
    }
}

#[test]
fn a_step_under_the_running_agent_leaves_one_even_record() {
    for step in STEPS {
        let mut rig = Rig::new();
        rig.lose(100);
        rig.set_clock(step);
        assert_eq!(
            losses(&rig.last(HOUR)),
            [(Cause::NIC_RING_OVERFLOW, 100)],
            "before it has noticed"
        );
        rig.lose(30);
        let history = rig.last(HOUR);
        assert_eq!(losses(&history), [(Cause::NIC_RING_OVERFLOW, 130)], "{step}");
        assert_eq!((history.window.watched_s, history.window.gaps_unix_s.len()), (120.0, 1));
        assert!(history.report.notes.iter().any(|note| note.contains("clock was set")));
        let [incident] = &history.incidents[..] else { panic!("{:?}", history.incidents) };
        assert_eq!((incident.packets, incident.start_us()), (130, rig.now() - 89 * SECOND));
        assert_eq!(losses(&rig.last(MINUTE)), [(Cause::NIC_RING_OVERFLOW, 30)]);

        rig.set_clock(-step);
        rig.lose(4);
        assert_eq!(losses(&rig.last(HOUR)), [(Cause::NIC_RING_OVERFLOW, 134)], "{step} and back");
    }
}

#[test]
fn a_step_while_the_agent_is_stopped_changes_nothing() {
    for step in STEPS {
        let mut rig = Rig::new();
        rig.lose(100);
        rig.agent = None;
        rig.set_clock(step);
        rig.start();
        rig.lose(30);
        let history = rig.last(HOUR);
        assert_eq!(
            (losses(&history), history.incidents.len()),
            (vec![(Cause::NIC_RING_OVERFLOW, 130)], 1)
        );
    }
}

#[test]
fn a_boot_with_another_time_keeps_the_record_and_its_order() {
    for (step, has_clock) in STEPS.into_iter().flat_map(|step| [(step, true), (step, false)]) {
        let mut rig = Rig::new();
        rig.lose(100);
        rig.agent = None;
        if !has_clock {
            let early_name = format!("00000001-{}.segment", START / SECOND);
            fs::rename(&rig.segments()[0], rig.folder.path().join(early_name)).unwrap();
        }
        rig.set_clock(step);
        rig.clock.boot = 2;
        rig.start();
        rig.lose(30);
        assert_eq!(losses(&rig.last(500 * DAY)), [(Cause::NIC_RING_OVERFLOW, 130)], "{step}");
        assert_eq!(losses(&rig.last(MINUTE)), [(Cause::NIC_RING_OVERFLOW, 30)], "{step}");
    }
}

#[test]
fn a_step_while_the_disk_refuses_loses_nothing_that_waits() {
    let mut rig = Rig::new();
    fs::remove_dir_all(rig.folder.path()).unwrap();
    rig.lose(100);
    rig.set_clock(-2 * HOUR as i64);
    rig.lose(30);
    assert_eq!(losses(&rig.last(HOUR)), [(Cause::NIC_RING_OVERFLOW, 130)]);
    assert_eq!(losses(&rig.last(MINUTE)), [(Cause::NIC_RING_OVERFLOW, 30)]);
}
