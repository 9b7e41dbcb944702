//! Counts datagrams. None is ever answered.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Shared;
use super::session::lock;
use crate::net;
use crate::wire::{Arrivals, Datagram};

const MOST_FLOWS: u16 = 2048;

pub(super) fn count(shared: &Shared) {
    // The padding is cut off unread.
    let mut start = [0; Datagram::LENGTH];
    while !shared.stopped.load(Relaxed) {
        if let Ok(length) = shared.udp.recv(&mut start)
            && let Ok(datagram) = Datagram::parse(&start[..length])
            && datagram.flow < MOST_FLOWS
            && let Some(session) = shared.sessions.find(datagram.session)
        {
            lock(&session.flows).entry(datagram.flow).or_default().note(datagram.sequence);
        }
    }
}

/// Waits until what has arrived is counted, so that a busy CPU does not look like loss.
pub(super) fn catch_up(shared: &Shared) {
    let over = net::after(Duration::from_secs(3));
    loop {
        let mut socket = [PollFd::new(&shared.udp, PollFlags::IN)];
        let is_empty = poll(&mut socket, Some(&Timespec::default())) == Ok(0);
        std::thread::sleep(Duration::from_millis(10));
        if is_empty || over() {
            return;
        }
    }
}

#[derive(Default)]
pub struct Flow {
    pub arrivals: Arrivals,
    highest: u64,
    /// Bit n is set if `highest - n` has come. Anything older is taken to be new.
    recent: u128,
}

impl Flow {
    fn note(&mut self, sequence: u64) {
        let shifted = |bits: u128, by: u64| if by < 128 { bits << by } else { 0 };
        if sequence > self.highest {
            self.recent = shifted(self.recent, sequence - self.highest);
            self.highest = sequence;
        }
        let bit = shifted(1, self.highest - sequence);
        if self.recent & bit != 0 {
            self.arrivals.duplicates += 1;
        } else {
            self.recent |= bit;
            self.arrivals.received += 1;
            self.arrivals.reordered += u64::from(sequence < self.highest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_does_not_make_up_for_a_loss() {
        let mut flow = Flow::default();
        [0, 0, 1, 4, 3, 3, 1000, u64::MAX].into_iter().for_each(|sequence| flow.note(sequence));
        assert_eq!(flow.arrivals, Arrivals { received: 6, duplicates: 2, reordered: 1 });
    }
}
