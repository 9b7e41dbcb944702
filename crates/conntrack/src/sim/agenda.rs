//! Things that will happen, earliest first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::Nanos;

/// Most events are added in the order in which they happen, and those cost constant time.
#[derive(Debug)]
pub struct Agenda<T> {
    in_order: VecDeque<(Nanos, T)>,
    others: BinaryHeap<Reverse<(Nanos, T)>>,
}

impl<T: Ord> Agenda<T> {
    pub fn new() -> Self {
        Self { in_order: VecDeque::new(), others: BinaryHeap::new() }
    }

    pub fn add(&mut self, at: Nanos, event: T) {
        if self.in_order.back().is_none_or(|(last, _)| *last <= at) {
            self.in_order.push_back((at, event));
        } else {
            self.others.push(Reverse((at, event)));
        }
    }

    /// Takes the earliest event, if it is due by `now`.
    pub fn due(&mut self, now: Nanos) -> Option<(Nanos, T)> {
        let is_due = |at: &Nanos| *at <= now;
        let queued = self.in_order.front().map(|(at, _)| *at).filter(is_due);
        let other = self.others.peek().map(|Reverse((at, _))| *at).filter(is_due);
        match (queued, other) {
            (None, None) => None,
            (Some(queued), other) if other.is_none_or(|other| queued <= other) => {
                self.in_order.pop_front()
            }
            _ => self.others.pop().map(|Reverse(event)| event),
        }
    }
}
