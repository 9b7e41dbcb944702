//! What is remembered of one namespace's firewall, and what a new reading adds to it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use dropsleuth_core::firewall::{Ruleset, Walker};
use dropsleuth_core::model::{DropRule, DropSite, Example, Firewall, Namespace, RuleId, Suspects};

use super::oracle::Kernel;
use crate::collect::Depth;
use crate::collect::namespace::FACTS_LIFETIME;

const MOST_SUSPECTS: usize = 16;
const MOST_SITES: usize = 256;
const MOST_EXAMPLES: usize = 32;
/// Rules that one reading's walks may visit, after which the remaining sites go unjudged.
const MOST_STEPS: usize = 20_000_000;

#[derive(Debug, Default)]
pub struct Reader {
    pub cookie: Option<u64>,
    /// Each dropping rule's counter at the last reading, and whether it had just risen.
    counters: Option<HashMap<RuleId, (u64, bool)>>,
    /// Traced drops that no reading has looked at yet.
    pub waiting: BTreeMap<DropSite, Vec<Example>>,
    /// When the last reading ended, and the earliest time for a tick's next one.
    pub last: Option<(Instant, Instant)>,
}

impl Reader {
    pub fn new(cookie: Option<u64>) -> Self {
        Self { cookie, ..Self::default() }
    }

    pub fn note(&mut self, site: &DropSite, examples: &[Example]) {
        if self.waiting.len() < MOST_SITES || self.waiting.contains_key(site) {
            let kept = self.waiting.entry(site.clone()).or_default();
            for example in examples {
                if kept.len() < MOST_EXAMPLES && !kept.contains(example) {
                    kept.push(example.clone());
                }
            }
        }
    }

    /// While the trace sees no drop, no counter of a dropping rule can move.
    pub fn is_due(&self, depth: Depth, is_traced: bool) -> bool {
        let Some((last, earliest)) = self.last else { return true };
        match (is_traced, depth) {
            (true, _) if self.waiting.is_empty() => false,
            (_, Depth::Full) => true,
            (true, Depth::Tick) => Instant::now() >= earliest,
            (false, Depth::Tick) => last.elapsed() >= FACTS_LIFETIME,
        }
    }

    pub fn read(&mut self, ruleset: &Ruleset, namespace: &Namespace) -> Option<Firewall> {
        let before = self.counters.take();
        let (mut now, mut rises, mut idle) = (HashMap::new(), HashMap::new(), HashSet::new());
        for (_, rule) in ruleset.dropping() {
            let Some(packets) = rule.packets else { continue };
            // A rule that is new, or whose counter fell, has started from zero.
            let earlier = before.as_ref().map(|all| all.get(&rule.id).copied().unwrap_or_default());
            let rise = earlier.map(|(then, _)| packets.checked_sub(then).unwrap_or(packets));
            // Counters are read after the trace, so a drop can show in them a reading earlier.
            if packets == 0 && earlier.is_none() || earlier == Some((packets, false)) {
                idle.insert(rule.id);
            }
            now.insert(rule.id, (packets, rise.is_some_and(|rise| rise > 0)));
            rises.extend(rise.map(|rise| (rule.id, rise)));
        }
        self.counters = Some(now);

        let devices = &namespace.devices;
        let mut walker = Walker { ruleset, devices, idle: &idle, oracle: Kernel::default() };
        let size: usize = ruleset.chains.iter().map(|chain| chain.rules.len()).sum();
        let mut walks_left = MOST_STEPS / size.max(1);
        let (mut suspects, mut flows) = (Vec::new(), HashMap::new());
        for (site, examples) in std::mem::take(&mut self.waiting) {
            let mut found = Suspects { site, ..Suspects::default() };
            if let Some(left) = walks_left.checked_sub(examples.len() + 1) {
                walks_left = left;
                let mut of_examples = BTreeSet::new();
                for example in &examples {
                    let rules = walker.suspects(&found.site, Some(example));
                    if let (1, Some(&only), Some(flow)) = (rules.len(), rules.first(), example.flow)
                    {
                        flows.insert(only, flow);
                    }
                    of_examples.extend(rules);
                }
                found.of_examples = listed(of_examples);
                found.of_any = listed(walker.suspects(&found.site, None));
            }
            suspects.push(found);
        }

        let lists = suspects.iter().flat_map(|it| [&it.of_any, &it.of_examples]).flatten();
        let named: HashSet<_> = lists.flatten().collect();
        let rules: Vec<_> = (ruleset.dropping())
            .map(|(chain, rule)| (chain, rule, rises.get(&rule.id).copied()))
            .filter(|(_, rule, rise)| named.contains(&rule.id) || *rise > Some(0))
            .map(|(chain, rule, rise)| DropRule {
                example: flows.remove(&rule.id),
                ..chain.describe(rule, rise)
            })
            .collect();
        let has_news = !(rules.is_empty() && suspects.is_empty());
        has_news.then_some(Firewall { netns: namespace.id, rules, suspects })
    }
}

fn listed(suspects: BTreeSet<RuleId>) -> Option<BTreeSet<RuleId>> {
    (suspects.len() <= MOST_SUSPECTS).then_some(suspects)
}
