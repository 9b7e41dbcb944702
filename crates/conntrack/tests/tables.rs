//! The tables and allocators against plain models of what they promise.

use std::collections::{BTreeMap, BTreeSet};

use dropsleuth_conntrack::Nanos;
use dropsleuth_conntrack::nat::{Allocator, Ports, Shortage, Tuple};
use dropsleuth_conntrack::table::{Entry, Lazy, Linux, State, Table, Timed, Timeouts};
use proptest::prelude::*;

const TIMEOUTS: Timeouts = Timeouts { open: 400, closed: 90, reset: 10, idle: 30, unanswered: 60 };
const MIN_HOLD: Nanos = 8;

#[derive(Debug, Clone, Copy)]
enum Step {
    Open,
    Set(State),
    Remove,
}

/// Each step with the time since the one before, and its key.
fn steps() -> impl Strategy<Value = Vec<(Nanos, u8, Step)>> {
    let step = prop_oneof![
        6 => Just(Step::Open),
        5 => prop::sample::select(&State::ALL[..]).prop_map(Step::Set),
        1 => Just(Step::Remove),
    ];
    prop::collection::vec((1..6u64, 0..30u8, step), 0..400)
}

/// What a table must do with a new key when all its entries are unexpired.
#[derive(Clone, Copy)]
enum WhenFull {
    Refuse,
    EvictOldest,
    EvictOldestFinished,
    /// It may refuse at any time, and evict what this allows.
    Unspecified(fn(State) -> bool),
}

/// Holds the table against a map that is searched from end to end at each step.
fn follow(
    mut table: impl Table<u8>,
    capacity: usize,
    rule: WhenFull,
    tick: Nanos,
    steps: &[(Nanos, u8, Step)],
) {
    let (mut model, mut now) = (BTreeMap::<u8, Entry<u8>>::new(), 0);
    for &(wait, key, step) in steps {
        now += wait * tick;
        model.retain(|_, entry| entry.since + TIMEOUTS.of(entry.state) * tick > now);
        let mut evicted = Vec::new();
        table.advance(now, &mut |entry| evicted.push(*entry));
        let id = table.get(&key, now).map(|(id, _)| id);
        match (step, id) {
            (Step::Open, _) => {
                let admitted =
                    table.open(key, now, &mut |entry| evicted.push(*entry)).entry.is_ok();
                let has_room = model.contains_key(&key) || model.len() < capacity;
                let victim = model.values().copied().filter(|entry| match rule {
                    WhenFull::EvictOldest => !has_room,
                    WhenFull::EvictOldestFinished => {
                        !has_room && entry.state != State::Open && now - entry.since >= MIN_HOLD
                    }
                    _ => false,
                });
                let victim = victim.min_by_key(|entry| entry.since);
                if !matches!(rule, WhenFull::Unspecified(_)) {
                    assert_eq!(admitted, has_room || victim.is_some());
                    assert_eq!(evicted, Vec::from_iter(victim));
                }
                evicted.iter().for_each(|entry| _ = model.remove(&entry.key));
                assert!(admitted || !model.contains_key(&key), "an entry was not reopened");
                model.extend(
                    admitted.then_some((key, Entry { key, state: State::Open, since: now })),
                );
            }
            (Step::Set(state), Some(id)) => {
                table.set_state(id, state, now);
                model.insert(key, Entry { key, state, since: now });
            }
            (Step::Remove, Some(id)) => {
                table.remove(id);
                model.remove(&key);
            }
            _ => {}
        }
        if let WhenFull::Unspecified(may_evict) = rule {
            assert!(evicted.iter().all(|entry| may_evict(entry.state)));
            model.retain(|_, entry| !evicted.contains(entry));
        }
        let found: Vec<_> = (0..30).filter_map(|key| table.get(&key, now)).collect();
        assert!(found.iter().map(|(_, entry)| entry).eq(model.values()));
        let ids: BTreeSet<_> = found.iter().map(|(id, _)| *id as usize).collect();
        assert!(ids.len() == model.len() && ids.iter().all(|&id| id < capacity));
        assert!((model.len()..=capacity).contains(&table.occupied()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn lazy_refuse_and_lru_do_exactly_what_the_model_does(size in 1..20usize, seed: u64, steps in steps()) {
        follow(Lazy::new(size, TIMEOUTS, MIN_HOLD, seed), size, WhenFull::EvictOldestFinished, 1, &steps);
        follow(Timed::refusing(size, TIMEOUTS, seed), size, WhenFull::Refuse, 1, &steps);
        follow(Timed::lru(size, TIMEOUTS, seed), size, WhenFull::EvictOldest, 1, &steps);
    }

    #[test]
    fn the_others_lose_no_entry_unannounced(size in 1..20usize, seed: u64, steps in steps()) {
        let never = WhenFull::Unspecified(|_| false);
        follow(Timed::buckets(size, TIMEOUTS, seed), size, never, 1, &steps);
        follow(Timed::collected(size, TIMEOUTS, 25, seed), size, never, 1, &steps);
        // In seconds, so that its collector runs.
        let tick = dropsleuth_conntrack::SECOND;
        let [open, closed, reset, idle, unanswered] = State::ALL.map(|state| TIMEOUTS.of(state) * tick);
        let linux = Linux::new(size, size / 2, Timeouts { open, closed, reset, idle, unanswered }, seed);
        follow(linux, size, WhenFull::Unspecified(|state| state != State::Open), tick, &steps);
    }

    #[test]
    fn no_port_is_given_twice_and_exhaustion_is_real(
        allocator in prop::sample::select(&Allocator::ALL[..]),
        width in 1..200u16,
        seed: u64,
        steps in prop::collection::vec((0..3u32, 900..1300u16, 0..5usize), 0..600),
    ) {
        let range = 1000..=999 + width;
        let mut ports = Ports::new(allocator, 1, range.clone(), 3, seed);
        let mut given = Vec::new();
        for (tenant, port, release) in steps {
            let is_blocks = allocator == Allocator::Blocks;
            let mine = given.iter().filter(|(owner, _)| !is_blocks || *owner == tenant).count();
            let room = usize::from(if is_blocks { width / 3 } else { width }) - mine;
            match ports.allocate(Tuple { tenant, destination: 0, port }).binding {
                Ok(binding) => {
                    prop_assert!(room > 0 && range.contains(&binding.port));
                    prop_assert!(given.iter().all(|(_, other)| *other != binding));
                    given.push((tenant, binding));
                }
                Err(Shortage::PortsExhausted) => prop_assert_eq!(room, 0),
                Err(Shortage::SearchGaveUp) => prop_assert!(room > 0 && !is_blocks && allocator != Allocator::Sequential),
            }
            if release == 0 && !given.is_empty() {
                ports.release(given.swap_remove(usize::from(port) % given.len()).1);
            }
        }
    }
}

#[test]
fn lazy_never_refuses_or_works_harder_at_a_million_entries() {
    const SIZE: u64 = 1 << 20;
    let mut table = Lazy::new(SIZE as usize, Timeouts::default(), 0, 7);
    for key in 0..3 * SIZE {
        let admission = table.open(key, key, &mut |old| assert_eq!(old.key + SIZE, key));
        assert!(admission.work <= Lazy::<u64>::MOST_WORK);
        table.set_state(admission.entry.unwrap(), State::Closed, key);
    }
}
