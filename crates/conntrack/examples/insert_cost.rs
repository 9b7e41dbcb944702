//! For benches/conntrack.sh: nanoseconds for each new connection at a million entries, in `Lazy`
//! and in a hash map with the same hash function, in alternating rounds.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Instant;

use dropsleuth_conntrack::table::{Lazy, State, Table, Timeouts};
use foldhash::quality::FixedState;

const SIZE: u64 = 1_000_000;
const ROUND: u64 = 20_000;
const ROUNDS: u64 = 200;

/// As wide as an IPv4 five-tuple.
fn key(number: u64) -> (u64, u64) {
    (number / 28_232, number % 28_232)
}

fn time(round: u64, mut connect: impl FnMut(u64)) -> f64 {
    let start = Instant::now();
    (round * ROUND..(round + 1) * ROUND).for_each(&mut connect);
    start.elapsed().as_nanos() as f64 / ROUND as f64
}

fn main() {
    let mut table = Lazy::new(SIZE as usize, Timeouts::default(), 0, 1);
    let mut map = HashMap::with_capacity_and_hasher(SIZE as usize, FixedState::with_seed(1));
    let (mut ours, mut plain, mut worst_work) = (Vec::new(), Vec::new(), 0);
    for round in 0..ROUNDS {
        ours.push(time(round, |number| {
            let admission = table.open(black_box(key(number)), number, &mut |_| ());
            worst_work = worst_work.max(admission.work);
            table.set_state(
                admission.entry.expect("a closed entry makes room"),
                State::Closed,
                number,
            );
        }));
        plain.push(time(round, |number| {
            black_box(number.checked_sub(SIZE).and_then(|oldest| map.remove(&key(oldest))));
            map.insert(black_box(key(number)), number);
        }));
    }
    for (name, mut times) in [("lazy_ns", ours), ("map_ns", plain)] {
        let when_full = &mut times[(SIZE / ROUND) as usize..];
        when_full.sort_by(f64::total_cmp);
        println!("{name} {:.1}", when_full[when_full.len() / 2]);
    }
    println!("worst_work {worst_work}");
}
