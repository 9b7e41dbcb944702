//! Capture filters in tcpdump's style that look at the innermost packet, inside any tunnels.

use std::iter::Peekable;
use std::net::IpAddr;
use std::str::{FromStr, SplitWhitespace};

use crate::decode::{Flow, protocol};

const MOST_WORDS: usize = 200;

/// Such as `tcp and port 5201 and not net 10.1.0.0/16`. It matches both directions of a flow.
#[derive(Debug, Clone)]
pub struct Filter(Term);

#[derive(Debug, Clone)]
enum Term {
    Protocol(&'static [u8]),
    Port(u16),
    Net(IpAddr, u32),
    Not(Box<Term>),
    And(Box<[Term; 2]>),
    Or(Box<[Term; 2]>),
}

impl Filter {
    pub fn matches(&self, flow: &Flow) -> bool {
        self.0.matches(flow)
    }
}

impl Term {
    fn matches(&self, flow: &Flow) -> bool {
        match self {
            Self::Protocol(numbers) => numbers.contains(&flow.protocol),
            Self::Port(port) => {
                matches!(flow.protocol, protocol::TCP | protocol::UDP)
                    && [flow.source_port, flow.destination_port].contains(port)
            }
            Self::Net(net, prefix) => [flow.source(), flow.destination()].iter().any(|address| {
                let common = match (address, net) {
                    (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                    (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                    _ => return false,
                };
                common >= *prefix
            }),
            Self::Not(term) => !term.matches(flow),
            Self::And(terms) => terms.iter().all(|term| term.matches(flow)),
            Self::Or(terms) => terms.iter().any(|term| term.matches(flow)),
        }
    }
}

impl FromStr for Filter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text =
            text.to_lowercase().replace('(', " ( ").replace(')', " ) ").replace('!', " not ");
        if text.split_whitespace().count() > MOST_WORDS {
            return Err(format!("it has more than {MOST_WORDS} words"));
        }
        let mut words = text.split_whitespace().peekable();
        let term = chain(&mut words)?;
        words.next().map_or(Ok(Self(term)), |word| Err(unexpected(word)))
    }
}

type Words<'a> = Peekable<SplitWhitespace<'a>>;

/// As in tcpdump, `and` and `or` bind equally, from the left.
fn chain(words: &mut Words) -> Result<Term, String> {
    let mut left = term(words)?;
    while let Some(word) = words.next_if(|word| matches!(*word, "and" | "&&" | "or" | "||")) {
        let both = Box::new([left, term(words)?]);
        left = if matches!(word, "and" | "&&") { Term::And(both) } else { Term::Or(both) };
    }
    Ok(left)
}

fn term(words: &mut Words) -> Result<Term, String> {
    let mut next = || words.next().ok_or("it ends too early");
    Ok(match next()? {
        "icmp" | "icmp6" => Term::Protocol(&[protocol::ICMP, protocol::ICMPV6]),
        name @ ("tcp" | "udp") => {
            let kind =
                Term::Protocol(if name == "tcp" { &[protocol::TCP] } else { &[protocol::UDP] });
            if words.peek() == Some(&"port") {
                Term::And(Box::new([kind, term(words)?]))
            } else {
                kind
            }
        }
        "port" => {
            let word = next()?;
            Term::Port(word.parse().map_err(|_| format!("{word:?} is not a port number"))?)
        }
        "host" | "net" => {
            let word = next()?;
            net(word).ok_or_else(|| format!("{word:?} is not an IP address or prefix"))?
        }
        "not" => Term::Not(Box::new(term(words)?)),
        "(" => {
            let inner = chain(words)?;
            words.next_if_eq(&")").ok_or("a parenthesis is not closed")?;
            inner
        }
        word => return Err(unexpected(word)),
    })
}

fn net(word: &str) -> Option<Term> {
    let (address, prefix) = word.split_once('/').map_or((word, None), |(a, b)| (a, Some(b)));
    let address: IpAddr = address.parse().ok()?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    let prefix = prefix.map_or(Some(bits), |prefix| prefix.parse().ok())?;
    (prefix <= bits).then_some(Term::Net(address, prefix))
}

fn unexpected(word: &str) -> String {
    format!(
        "did not expect {word:?}; use tcp, udp, icmp, port N, host ADDRESS, net PREFIX, and, or, not"
    )
}
