//! From the expressions of an nftables rule to its conditions and action.

use dropsleuth_core::firewall::{Action, Condition, Field, Rule, Values};

use super::nftables::{number, text};
use super::xtables;
use crate::netlink::{Attributes, Bytes};

const VERDICT_REGISTER: u32 = 0;

/// Finds a chain of the rule's table by name.
type Find<'a> = &'a dyn Fn(String) -> Option<usize>;

/// What the expression before left in a register.
#[derive(Debug, Clone)]
pub struct Loaded {
    register: u32,
    field: Field,
    mask: Vec<u8>,
}

/// The rule takes its verdict from a map.
pub struct VerdictMap {
    pub set: String,
    pub key: Loaded,
}

impl Loaded {
    const UNKNOWN: Self = Self { register: VERDICT_REGISTER, field: Field::Unknown, mask: vec![] };

    fn is(&self, values: Values, negated: bool) -> Condition {
        match self.field {
            Field::Unknown => Condition::UNKNOWN,
            field => Condition { field, mask: self.mask.clone(), values, negated },
        }
    }

    pub fn equals(&self, value: &[u8]) -> Condition {
        self.is(range(value, value), false)
    }
}

fn range(low: &[u8], high: &[u8]) -> Values {
    Values::Ranges(vec![(low.to_vec(), high.to_vec())])
}

pub fn value(data: Bytes<'_>) -> Option<&[u8]> {
    Some(data.nested().get(1)?.0)
}

pub fn counted(counter: Bytes<'_>) -> Option<u64> {
    counter.nested().get(2)?.be64_at(0)
}

pub fn verdict(data: Bytes<'_>, find: Find<'_>) -> Option<Action> {
    let verdict = data.nested().get(2)?.nested();
    Some(match number(&verdict, 1)?.cast_signed() {
        0 => Action::Drop("drop"),
        1 => Action::Accept,
        -3 => Action::Jump(find(text(&verdict, 2)?)?),
        -4 => Action::Goto(find(text(&verdict, 2)?)?),
        -5 => Action::Return,
        _ => Action::Continue,
    })
}

pub fn parse(expressions: Bytes<'_>, find: Find<'_>) -> (Rule, Option<VerdictMap>) {
    let mut parser = Parser { rule: Rule::default(), loaded: Loaded::UNKNOWN, map: None };
    for (_, expression) in expressions.nested() {
        let expression = expression.nested();
        let name = expression.get(1).unwrap_or_default().text();
        let before = parser.rule.conditions.len();
        if parser.add(&name, expression.get(2).unwrap_or_default(), find).is_none() {
            parser.loaded = Loaded::UNKNOWN;
            parser.rule.conditions.push(Condition::UNKNOWN);
        }
        // A counter before a condition counts packets that the rule then lets go.
        if parser.rule.conditions.len() > before {
            parser.rule.packets = None;
        }
    }
    (parser.rule, parser.map)
}

struct Parser {
    rule: Rule,
    loaded: Loaded,
    map: Option<VerdictMap>,
}

impl Parser {
    /// `None` for an expression that is not understood, and so may end the rule or not.
    fn add(&mut self, name: &str, body: Bytes<'_>, find: Find<'_>) -> Option<()> {
        let data = body.nested();
        match name {
            "payload" | "meta" | "ct" => self.load(name, &data)?,
            "bitwise" => self.apply_mask(&data)?,
            "cmp" => self.compare(&data)?,
            "range" => {
                let values = range(value(data.get(3)?)?, value(data.get(4)?)?);
                self.require(number(&data, 1)?, values, number(&data, 2)? == 1);
            }
            "lookup" => {
                let (set, register) = (text(&data, 1)?, number(&data, 2)?);
                match number(&data, 3) {
                    None => self.require(register, Values::Set(set), number(&data, 5) == Some(1)),
                    Some(VERDICT_REGISTER) => {
                        self.map = Some(VerdictMap { set, key: self.read(register) });
                    }
                    Some(_) => return None,
                }
            }
            "immediate" if number(&data, 1)? == VERDICT_REGISTER => {
                self.rule.action = verdict(data.get(2)?, find)?;
            }
            "immediate" => self.loaded = Loaded::UNKNOWN,
            "counter" => self.rule.packets = counted(body),
            "match" => {
                xtables::add_match(
                    &mut self.rule,
                    &text(&data, 1)?,
                    number(&data, 2)?,
                    data.get(3)?,
                );
            }
            "target" => xtables::add_target(&mut self.rule, &text(&data, 1)?),
            "reject" => self.rule.action = Action::Drop("reject"),
            "queue" => self.rule.perhaps(Action::Drop("queue")),
            "synproxy" => self.rule.perhaps(Action::Drop("proxy")),
            "nat" | "masq" | "redir" | "fwd" => self.rule.perhaps(Action::Accept),
            "log" | "notrack" => {}
            _ => return None,
        }
        Some(())
    }

    fn load(&mut self, name: &str, data: &Attributes<'_>) -> Option<()> {
        // Without a destination it changes the packet instead.
        let Some(register) = number(data, 1) else { return Some(()) };
        let span = || Some((number(data, 3)? as usize, number(data, 4)? as usize));
        let field = match (name, number(data, 2)?) {
            ("payload", 1) => span().map(|(offset, length)| Field::Network(offset, length))?,
            ("payload", 2) => span().map(|(offset, length)| Field::Transport(offset, length))?,
            ("meta", 1) => Field::Ethertype,
            ("meta", 4) => Field::InIndex,
            ("meta", 5) => Field::OutIndex,
            ("meta", 6) => Field::InName,
            ("meta", 7) => Field::OutName,
            ("meta", 15) => Field::Family,
            ("meta", 16) => Field::Protocol,
            ("ct", 0) => Field::ConntrackState,
            _ => Field::Unknown,
        };
        self.loaded = Loaded { register, field, mask: Vec::new() };
        Some(())
    }

    fn apply_mask(&mut self, data: &Attributes<'_>) -> Option<()> {
        let (mask, flips) = (value(data.get(4)?)?, value(data.get(5)?)?);
        let source = self.read(number(data, 1)?);
        (source.mask.is_empty() && flips.iter().all(|&byte| byte == 0)).then_some(())?;
        self.loaded = Loaded { register: number(data, 2)?, mask: mask.to_vec(), ..source };
        Some(())
    }

    fn compare(&mut self, data: &Attributes<'_>) -> Option<()> {
        let value = value(data.get(3)?)?;
        let (lowest, highest) = (vec![0; value.len()], vec![0xff; value.len()]);
        let (values, negated) = match number(data, 2)? {
            operator @ (0 | 1) => (range(value, value), operator == 1),
            operator @ (2 | 5) => (range(value, &highest), operator == 2),
            operator @ (3 | 4) => (range(&lowest, value), operator == 4),
            _ => return None,
        };
        self.require(number(data, 1)?, values, negated);
        Some(())
    }

    /// A key of several fields starts in an earlier register than the last one loaded.
    fn read(&self, register: u32) -> Loaded {
        if self.loaded.register == register { self.loaded.clone() } else { Loaded::UNKNOWN }
    }

    fn require(&mut self, register: u32, values: Values, negated: bool) {
        let condition = self.read(register).is(values, negated);
        if !self.rule.conditions.last_mut().is_some_and(|last| last.narrow(&condition)) {
            self.rule.conditions.push(condition);
        }
    }
}
