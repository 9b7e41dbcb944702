use std::convert::Infallible;

use proptest::prelude::*;

use super::*;
use crate::bisect::offloads::{self, Offload};

/// What a veth has on, once GRO is.
const VETH: &str = "tx-scatter-gather tx-checksum-ip-generic highdma tx-scatter-gather-fraglist \
    tx-vlan-hw-insert rx-vlan-hw-parse tx-generic-segmentation rx-gro tx-tcp-segmentation \
    tx-tcp6-segmentation tx-gre-segmentation tx-gre-csum-segmentation tx-ipxip4-segmentation \
    tx-ipxip6-segmentation tx-udp_tnl-segmentation tx-udp_tnl-csum-segmentation \
    tx-udp-segmentation tx-gso-list rx-checksum rx-ntuple-filter";

fn veths(count: usize) -> Vec<Offload> {
    offloads::offloads(&vec![VETH.split(' ').map(str::to_owned).collect(); count])
}

fn set(all: &[Offload], members: &[(usize, &str)]) -> Set {
    let is = |it: &Offload| members.contains(&(it.device, it.name.as_str()));
    (0..all.len()).filter(|&index| is(&all[index])).collect()
}

/// Searches for `truth` with a test that errs when `lies(run, is_broken)`, and counts the runs.
fn find(all: &[Offload], truth: &[Set], lies: impl Fn(u32, bool) -> bool) -> (Conclusion, u32) {
    let (suspects, mut runs) = (offloads::suspects(all), 0);
    let Ok(mut conclusion) = search(&suspects, false, |on| {
        assert!(on.iter().all(|&one| suspects[one].needs.iter().all(|need| on.contains(need))));
        runs += 1;
        let is_broken = truth.iter().any(|set| set.is_subset(on));
        Ok::<_, Infallible>(is_broken == lies(runs, is_broken))
    });
    if let Conclusion::Culprits(sets) = &mut conclusion {
        sets.sort();
    }
    (conclusion, runs)
}

#[test]
fn any_one_culprit_is_named_without_what_it_needs_and_gro_within_twelve_runs() {
    let all = veths(8);
    for (index, offload) in all.iter().enumerate() {
        let truth = vec![Set::from([index])];
        let (conclusion, runs) = find(&all, &truth, |_, _| false);
        assert_eq!(conclusion, Conclusion::Culprits(truth), "{offload:?}");
        assert!(runs <= if offload.name == "gro" { 12 } else { 15 }, "{offload:?}: {runs}");
    }
}

#[test]
fn culprits_that_act_alone_are_told_from_those_that_act_together() {
    let all = veths(3);
    let truth = vec![set(&all, &[(0, "tso"), (1, "gro")]), set(&all, &[(2, "gro")])];
    assert_eq!(find(&all, &truth, |_, _| false).0, Conclusion::Culprits(truth));
}

#[test]
fn a_test_that_does_not_depend_on_the_suspects_blames_none() {
    let all = veths(2);
    assert_eq!(find(&all, &[], |_, _| false).0, Conclusion::NotBroken);
    assert_eq!(find(&all, &[Set::new()], |_, _| false).0, Conclusion::NotTheSuspects);
    assert_eq!(find(&all, &[], |run, _| run % 2 == 0).0, Conclusion::TooNoisy);
}

#[test]
fn no_single_wrong_answer_misleads() {
    let all = veths(3);
    for index in 0..all.len() {
        for wrong in 1..16 {
            let truth = vec![Set::from([index])];
            let (conclusion, _) = find(&all, &truth, |run, _| run == wrong);
            assert_eq!(conclusion, Conclusion::Culprits(truth), "wrong in run {wrong}");
        }
    }
}

#[test]
fn a_noisy_test_seldom_misleads() {
    let all = veths(4);
    let truth = vec![set(&all, &[(2, "gro")])];
    // In percent: a broken path that passes, and a sound one that fails.
    for (misses, alarms) in [(30, 0), (0, 15), (10, 10)] {
        let is_right = |&seed: &u64| {
            let lies = |run: u32, is_broken| {
                let mixed = (seed << 32 | u64::from(run)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let roll = ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) % 100;
                roll < if is_broken { misses } else { alarms }
            };
            find(&all, &truth, lies).0 == Conclusion::Culprits(truth.clone())
        };
        let right = (0..200).filter(is_right).count();
        assert!(right >= 192, "{right} of 200 with {misses}% misses and {alarms}% false alarms");
    }
}

proptest! {
    #[test]
    fn each_set_found_is_bad_and_smallest_and_the_cure_cures(
        truth in prop::collection::vec(prop::collection::btree_set(0..48usize, 1..4), 1..4),
    ) {
        let all = veths(3);
        let suspects = offloads::suspects(&all);
        let sets = Search { suspects: &suspects, judge: Judge::new(|_: &Set| Ok::<_, ()>(true)) };
        let is_bad = |on: &Set| truth.iter().any(|set| set.is_subset(on));
        let Conclusion::Culprits(found) = find(&all, &truth, |_, _| false).0 else { panic!() };
        let mut rest: Set = (0..all.len()).collect();
        for set in &found {
            let on = sets.with_needs(set);
            prop_assert!(is_bad(&on));
            prop_assert!(set.iter().all(|&one| !is_bad(&sets.without(&on, Some(one)))));
            rest = sets.without(&rest, set.last().copied());
        }
        prop_assert!(!is_bad(&rest));
    }
}
