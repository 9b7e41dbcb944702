//! Finds the smallest sets of switches that break something while they are on.
//!
//! It is the old advice, "turn everything off, then on one at a time", by halves. It assumes that
//! turning more switches on never cures anything.

mod judge;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::judge::Judge;

/// Indices of suspects.
pub type Set = BTreeSet<usize>;

const MOST_ATTEMPTS: u32 = 4;

#[derive(Debug, Clone)]
pub struct Suspect {
    /// Earlier suspects without which it cannot be on.
    pub needs: Vec<usize>,
    /// Likelier suspects are reached in fewer trials.
    pub weight: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Conclusion {
    /// Each set breaks it by itself. With the last member of each turned off, all is well.
    Culprits(Vec<Set>),
    /// The test passes as things are.
    NotBroken,
    /// The test fails with every suspect off, too.
    NotTheSuspects,
    /// The test contradicts itself too often.
    TooNoisy,
}

/// `passes` runs the test with just the given suspects on. A test that contradicts itself is
/// repeated from then on; a `noisy` one is from the start.
pub fn search<E>(
    suspects: &[Suspect],
    noisy: bool,
    passes: impl FnMut(&Set) -> Result<bool, E>,
) -> Result<Conclusion, E> {
    let all: Set = (0..suspects.len()).collect();
    let mut search = Search { suspects, judge: Judge::new(passes) };
    for attempt in u32::from(noisy)..MOST_ATTEMPTS {
        if attempt > 0
            && let Some(conclusion) = search.judge.calibrate(&all, attempt)?
        {
            return Ok(conclusion);
        }
        if let Some(conclusion) = search.attempt(&all)? {
            return Ok(conclusion);
        }
    }
    Ok(Conclusion::TooNoisy)
}

struct Search<'a, F> {
    suspects: &'a [Suspect],
    judge: Judge<F>,
}

impl<E, F: FnMut(&Set) -> Result<bool, E>> Search<'_, F> {
    /// `None` if the test contradicted itself.
    fn attempt(&mut self, all: &Set) -> Result<Option<Conclusion>, E> {
        let none = Set::new();
        if self.judge.is_good(all)? {
            return Ok(self.confirm(&[(all, true); 4])?.then_some(Conclusion::NotBroken));
        }
        if !self.judge.is_good(&none)? {
            return Ok(self.confirm(&[(&none, false); 2])?.then_some(Conclusion::NotTheSuspects));
        }
        let (mut rest, mut culprits) = (all.clone(), Vec::new());
        while !self.judge.is_good(&rest)? {
            let Some(set) = self.smallest_bad(&rest)? else { return Ok(None) };
            rest = self.without(&rest, set.last().copied());
            culprits.push(set);
        }
        // One wrong answer must not be enough for a wrong conclusion, so ask what it rests on again.
        let mut facts = vec![(rest, true)];
        let is_simple = matches!(&culprits[..], [only] if only.len() == 1);
        for set in &culprits {
            let needed = self.with_needs(set);
            if !is_simple {
                // A fault that shows only now and then would make any bystander look necessary.
                let lesser = set.iter().map(|&one| (self.without(&needed, Some(one)), true));
                facts.extend(lesser.cycle().take(set.len() * if set.len() > 1 { 3 } else { 1 }));
            }
            facts.push((needed, false));
        }
        let facts: Vec<_> = facts.iter().map(|(set, is_good)| (set, *is_good)).collect();
        Ok(self.confirm(&facts)?.then_some(Conclusion::Culprits(culprits)))
    }

    fn confirm(&mut self, facts: &[(&Set, bool)]) -> Result<bool, E> {
        for (set, is_good) in facts {
            if self.judge.ask_again(set)? != *is_good {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Turns suspects on in order. The one with which it breaks belongs to the set, and the set's
    /// other members are among those before it.
    fn smallest_bad(&mut self, bad: &Set) -> Result<Option<Set>, E> {
        let mut candidates: Vec<usize> = bad.iter().copied().collect();
        let mut found = Set::new();
        while self.judge.is_good(&self.with_needs(&found))? {
            let kept = self.with_needs(&found);
            candidates.retain(|candidate| !kept.contains(candidate));
            let (mut good, mut broken) = (0, candidates.len());
            while broken - good > 1 {
                let middle = good + self.half_by_weight(&candidates[good..broken]);
                let on = kept.iter().chain(&candidates[..middle]).copied().collect();
                *(if self.judge.is_good(&on)? { &mut good } else { &mut broken }) = middle;
            }
            let Some(&culprit) = candidates.get(good) else { return Ok(None) };
            found.insert(culprit);
            candidates.truncate(good);
        }
        Ok(Some(found).filter(|found| !found.is_empty()))
    }

    /// At least one, and not all.
    fn half_by_weight(&self, candidates: &[usize]) -> usize {
        let weight =
            |some: &[usize]| some.iter().map(|&one| self.suspects[one].weight).sum::<u32>();
        let imbalance =
            |&cut: &usize| weight(&candidates[..cut]).abs_diff(weight(&candidates[cut..]));
        (1..candidates.len()).min_by_key(imbalance).unwrap_or(1)
    }

    fn with_needs(&self, set: &Set) -> Set {
        let mut whole = set.clone();
        for (index, suspect) in self.suspects.iter().enumerate().rev() {
            if whole.contains(&index) {
                whole.extend(&suspect.needs);
            }
        }
        whole
    }

    /// Also without all that needs it.
    fn without(&self, set: &Set, off: Option<usize>) -> Set {
        let mut rest = Set::new();
        for &index in set.iter().filter(|&&index| Some(index) != off) {
            if self.suspects[index].needs.iter().all(|need| rest.contains(need)) {
                rest.insert(index);
            }
        }
        rest
    }
}
