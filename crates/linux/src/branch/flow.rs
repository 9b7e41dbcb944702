//! Disassembles an x86-64 function, and finds the jumps at which a packet's drop is decided.
//!
//! An instruction is *doomed* when every way from it to the function's end frees a packet. A
//! conditional jump decides a drop when it is not doomed itself but one of its two sides is.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, FlowControl, Formatter, GasFormatter, Instruction,
    Mnemonic,
};

use super::Side;
use super::code::Kallsyms;

const CONTEXT: usize = 3;
/// Calls that say nothing about where in a function one is.
const BOOKKEEPING: [&str; 4] = ["__fentry__", "__x86_", "ftrace_", "__SCT__"];

struct Node {
    instruction: Instruction,
    /// The function that it calls, or jumps to in place of returning.
    callee: Option<String>,
    /// Instructions that may run next. An address without a node lies outside the function.
    next: Vec<u64>,
}

/// A conditional jump.
#[derive(Debug)]
pub struct Fork {
    pub address: u64,
    pub drops_when: Option<Side>,
    /// Bit `n` tells whether it jumps when the carry, parity, zero, sign and overflow flags, from
    /// the lowest bit up, spell `n`.
    pub truth_table: u32,
}

pub struct Graph<'a> {
    symbols: &'a Kallsyms,
    entry: u64,
    nodes: BTreeMap<u64, Node>,
}

/// Whether a function of this name frees a packet as dropped.
fn is_drop(name: &str) -> bool {
    let name = name.split('.').next().unwrap_or(name);
    name.starts_with("kfree_skb") && name != "kfree_skbmem" && name != "kfree_skb_partial"
        || name.starts_with("tcp_drop")
        || name.starts_with("dev_kfree_skb")
        || ["sk_skb_reason_drop", "ovs_kfree_skb_reason"].contains(&name)
}

impl<'a> Graph<'a> {
    /// `parts` are addresses with the code that is there; the first is the function's entry.
    pub fn new(parts: &[(u64, Vec<u8>)], symbols: &'a Kallsyms) -> Self {
        let code_at = |address: u64| {
            parts.iter().find_map(|(start, code)| {
                let offset = usize::try_from(address.checked_sub(*start)?).ok()?;
                code.get(offset..).filter(|rest| !rest.is_empty())
            })
        };
        let entry = parts.first().map_or(0, |part| part.0);
        let (mut nodes, mut pending) = (BTreeMap::new(), vec![entry]);
        while let Some(address) = pending.pop() {
            let Some(code) = code_at(address).filter(|_| !nodes.contains_key(&address)) else {
                continue;
            };
            let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
            let (after, target) = (instruction.next_ip(), instruction.near_branch_target());
            let callee = symbols.at(target).filter(|_| code_at(target).is_none());
            let callee = callee.map(|symbol| symbol.name.clone());
            let next = match instruction.flow_control() {
                _ if instruction.is_invalid() || instruction.mnemonic() == Mnemonic::Int3 => vec![],
                _ if callee.as_deref() == Some("__stack_chk_fail") => vec![],
                FlowControl::Return | FlowControl::IndirectBranch => vec![0],
                FlowControl::UnconditionalBranch => vec![target],
                FlowControl::ConditionalBranch => vec![target, after],
                // What follows a call that never returns may be another function.
                _ => code_at(after).map(|_| after).into_iter().collect(),
            };
            pending.extend(&next);
            nodes.insert(address, Node { instruction, callee, next });
        }
        Self { symbols, entry, nodes }
    }

    /// Another tracer's breakpoint hides the instruction under it.
    pub fn has_breakpoint(&self) -> bool {
        let is_breakpoint = |node: &Node| node.instruction.mnemonic() == Mnemonic::Int3;
        let ends_quietly = |node: &Node| {
            matches!(node.instruction.flow_control(), FlowControl::Exception | FlowControl::Call)
        };
        // Padding follows a BUG or a call that never returns.
        let arrivals = self.nodes.values().filter(|node| !ends_quietly(node));
        let mut arrivals = arrivals.flat_map(|node| &node.next).chain([&self.entry]);
        arrivals.any(|address| self.nodes.get(address).is_some_and(is_breakpoint))
    }

    pub fn forks(&self) -> Vec<Fork> {
        let frees = |address: u64| match self.nodes.get(&address) {
            Some(node) if node.instruction.flow_control() != FlowControl::Call => false,
            Some(node) => node.callee.as_deref().is_some_and(is_drop),
            None => self.symbols.at(address).is_some_and(|symbol| is_drop(&symbol.name)),
        };
        let is_exit = |address: u64| !self.nodes.contains_key(&address) && !frees(address);
        let can_escape = self.reaching(is_exit, frees);
        let can_drop = self.reaching(frees, |_| false);
        let is_doomed = |address: &u64| can_drop.contains(address) && !can_escape.contains(address);
        let jumps = self.nodes.iter().filter(|(_, node)| node.instruction.is_jcc_short_or_near());
        let fork = |(address, node): (&u64, &Node)| Fork {
            address: *address,
            drops_when: match node.next[..] {
                _ if is_doomed(address) => None,
                [target, _] if is_doomed(&target) => Some(Side::Taken),
                [_, after] if is_doomed(&after) => Some(Side::NotTaken),
                _ => None,
            },
            truth_table: truth_table(node.instruction.condition_code()),
        };
        jumps.map(fork).collect()
    }

    /// The addresses from which a goal can be reached without passing a barrier.
    fn reaching(&self, goal: impl Fn(u64) -> bool, barrier: impl Fn(u64) -> bool) -> BTreeSet<u64> {
        let mut sources = BTreeMap::<u64, Vec<u64>>::new();
        for (&address, node) in self.nodes.iter().filter(|(address, _)| !barrier(**address)) {
            node.next.iter().for_each(|&next| sources.entry(next).or_default().push(address));
        }
        let addresses =
            self.nodes.iter().flat_map(|(address, node)| node.next.iter().chain([address]));
        let goals = addresses.copied().filter(|&address| goal(address)).collect();
        spread(goals, |address| sources.get(&address).cloned().unwrap_or_default())
    }

    /// For each instruction, the functions that every way to it calls first, in order.
    pub fn calls_before(&self, addresses: &[u64]) -> Vec<Vec<String>> {
        let is_landmark = |node: &Node| {
            let name = node.callee.as_deref().filter(|_| node.instruction.is_call_near());
            name.is_some_and(|name| !BOOKKEEPING.iter().any(|start| name.starts_with(start)))
        };
        let without = |call: u64| {
            spread(vec![self.entry], |address| match self.nodes.get(&address) {
                Some(node) if address != call => node.next.clone(),
                _ => Vec::new(),
            })
        };
        let calls = self.nodes.iter().filter(|(_, node)| is_landmark(node));
        let mut calls: Vec<_> = calls.map(|(&address, node)| (without(address), node)).collect();
        // The earlier a call comes, the less can be reached without it.
        calls.sort_by_key(|(reached, _)| reached.len());
        let before = |address: &u64| {
            let needed = calls.iter().filter(|(reached, _)| !reached.contains(address));
            needed.filter_map(|(_, node)| node.callee.clone()).collect()
        };
        addresses.iter().map(before).collect()
    }

    /// The jump at `address` in objdump's syntax, after the few instructions that lead up to it.
    pub fn listing(&self, address: u64) -> Vec<String> {
        let mut formatter = GasFormatter::new();
        formatter.options_mut().set_uppercase_hex(false);
        let mut lines = Vec::new();
        let mut follower = None;
        for (&at, node) in self.nodes.range(..=address).rev().take(CONTEXT + 1) {
            if follower.is_some_and(|follower| !node.next.contains(&follower)) {
                break;
            }
            let mut text = String::new();
            match node.instruction.near_branch_target() {
                0 => formatter.format(&node.instruction, &mut text),
                target => {
                    formatter.format_mnemonic(&node.instruction, &mut text);
                    text = format!("{text} {}", self.label(target));
                }
            }
            lines.insert(0, text);
            follower = Some(at);
        }
        lines
    }

    /// `function+0x1f`.
    pub fn label(&self, address: u64) -> String {
        match self.symbols.at(address) {
            Some(symbol) if symbol.address == address => symbol.name.clone(),
            Some(symbol) => format!("{}+{:#x}", symbol.name, address - symbol.address),
            None => "?".to_owned(),
        }
    }
}

fn spread(mut pending: Vec<u64>, neighbours: impl Fn(u64) -> Vec<u64>) -> BTreeSet<u64> {
    let mut seen = BTreeSet::new();
    while let Some(address) = pending.pop() {
        if seen.insert(address) {
            pending.extend(neighbours(address));
        }
    }
    seen
}

fn truth_table(condition: ConditionCode) -> u32 {
    // Bit `n` of a flag's column is that flag's bit of `n`.
    let [carry, parity, zero, sign, overflow]: [u32; 5] =
        [0xaaaa_aaaa, 0xcccc_cccc, 0xf0f0_f0f0, 0xff00_ff00, 0xffff_0000];
    let less = sign ^ overflow;
    match condition {
        ConditionCode::None => u32::MAX,
        ConditionCode::o => overflow,
        ConditionCode::no => !overflow,
        ConditionCode::b => carry,
        ConditionCode::ae => !carry,
        ConditionCode::e => zero,
        ConditionCode::ne => !zero,
        ConditionCode::be => carry | zero,
        ConditionCode::a => !(carry | zero),
        ConditionCode::s => sign,
        ConditionCode::ns => !sign,
        ConditionCode::p => parity,
        ConditionCode::np => !parity,
        ConditionCode::l => less,
        ConditionCode::ge => !less,
        ConditionCode::le => less | zero,
        ConditionCode::g => !(less | zero),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYMBOLS: &str = "1000 T handle\n1040 T lock\n1050 T kfree_skb_reason\n1060 T end\n";
    #[rustfmt::skip]
    const HANDLE: [u8; 34] = [
        0x85, 0xff,                   // 00 test %edi,%edi
        0x74, 0x0f,                   // 02 je drop
        0xe8, 0x37, 0x00, 0x00, 0x00, // 04 call lock
        0x7c, 0x01,                   // 09 jl 0c, which decides nothing
        0x90,                         // 0b
        0x72, 0x42,                   // 0c jb kfree_skb_reason
        0x7f, 0x02,                   // 0e jg 12
        0xeb, 0x01,                   // 10 jmp drop
        0xc3,                         // 12 ret
        0xff, 0xc9,                   // 13 drop: dec %ecx
        0x75, 0xfc,                   // 15 jne drop, a loop that is doomed already
        0xe8, 0x34, 0x00, 0x00, 0x00, // 17 call kfree_skb_reason
        0xeb, 0xf4,                   // 1c jmp 12
        0x74, 0xf3, 0xcc, 0xcc,       // 1e never reached
    ];

    #[test]
    fn finds_the_jumps_that_decide_a_drop_and_no_others() {
        let symbols = Kallsyms::parse(SYMBOLS);
        let graph = Graph::new(&[(0x1000, HANDLE.to_vec())], &symbols);
        let forks: Vec<_> = graph.forks().iter().map(|it| (it.address, it.drops_when)).collect();
        let (taken, not_taken) = (Some(Side::Taken), Some(Side::NotTaken));
        assert_eq!(
            forks,
            [(0x1002, taken), (0x1009, None), (0x100c, taken), (0x100e, not_taken), (0x1015, None)]
        );
        assert_eq!(graph.calls_before(&[0x1002, 0x100e]), [vec![], vec!["lock"]]);
        assert_eq!(graph.listing(0x1002), ["test %edi,%edi", "je handle+0x13"]);
        assert!(!graph.has_breakpoint());
    }

    #[test]
    fn notices_the_breakpoint_of_another_tracer() {
        let mut probed = HANDLE;
        probed[0x0c] = 0xcc;
        let symbols = Kallsyms::parse(SYMBOLS);
        assert!(Graph::new(&[(0x1000, probed.to_vec())], &symbols).has_breakpoint());
    }

    #[test]
    fn truth_tables_agree_with_comparisons() {
        use ConditionCode::*;
        for (left, right) in (0..=255u8).flat_map(|left| (0..=255u8).map(move |it| (left, it))) {
            let signed = (left.cast_signed(), right.cast_signed());
            let (difference, overflow) = signed.0.overflowing_sub(signed.1);
            let flags = [left < right, false, difference == 0, difference < 0, overflow];
            let row: u32 = (0..5).map(|bit| u32::from(flags[bit]) << bit).sum();
            let jumps = [e, b, be, a, l, le, g, ge].map(|code| truth_table(code) >> row & 1 == 1);
            let (unsigned, signed) = (left.cmp(&right), signed.0.cmp(&signed.1));
            assert_eq!(
                jumps[..4],
                [unsigned.is_eq(), unsigned.is_lt(), unsigned.is_le(), unsigned.is_gt()]
            );
            assert_eq!(
                jumps[4..],
                [signed.is_lt(), signed.is_le(), signed.is_gt(), signed.is_ge()]
            );
        }
    }
}
