//! Lines of `conntrack -L`, `conntrack -E`, `/proc/net/nf_conntrack` and
//! `ovs-appctl dpctl/dump-conntrack`.

use crate::census::{Entry, TCP, TcpState, Tuple, protocol_number};

/// Whether a line sets out to be an entry, so that failing to read it is worth a complaint.
pub fn looks_like_entry(line: &str) -> bool {
    line.as_bytes().windows(4).any(|word| word.eq_ignore_ascii_case(b"src="))
}

/// Reads one entry. The error says what is wrong with the line.
pub fn entry(line: &str) -> Result<Entry, String> {
    let is_break = |c: char| c.is_whitespace() || matches!(c, ',' | '(' | ')' | '[' | ']' | '|');
    let mut words = line.split(is_break).filter(|word| !word.is_empty());
    let mut name = words.next().unwrap_or_default();
    if ["ipv4", "ipv6"].iter().any(|family| name.eq_ignore_ascii_case(family)) {
        name = words.nth(1).unwrap_or_default();
    }
    let mut entry = Entry { replied: true, ..Entry::default() };
    let (mut sides, mut numbers) = ([Side::default(); 2], Vec::new());
    let mut sides_begun = 0usize;
    for word in words {
        let Some((key, value)) = word.split_once('=') else {
            match word.parse::<u32>() {
                Ok(number) => numbers.push(number),
                Err(_) if word.eq_ignore_ascii_case("UNREPLIED") => entry.replied = false,
                Err(_) if word.eq_ignore_ascii_case("ASSURED") => entry.assured = true,
                Err(_) => entry.state = entry.state.or(TcpState::named(word)),
            }
            continue;
        };
        let is = |name: &str| key.eq_ignore_ascii_case(name);
        let bad = || format!("{word:?} has no valid value");
        sides_begun += usize::from(is("src"));
        // A third tuple is that of a master connection.
        match sides_begun.checked_sub(1).and_then(|side| sides.get_mut(side)) {
            Some(side) if is("src") => side.source = Some(value.parse().map_err(|_| bad())?),
            Some(side) if is("dst") => side.destination = Some(value.parse().map_err(|_| bad())?),
            Some(side) if is("sport") => side.ports.0 = value.parse().map_err(|_| bad())?,
            Some(side) if is("dport") => side.ports.1 = value.parse().map_err(|_| bad())?,
            _ if is("zone") || is("zone-orig") => entry.zone = value.parse().map_err(|_| bad())?,
            _ if is("state") || is("state_orig") => entry.state = TcpState::named(value),
            _ if is("timeout") => entry.timeout_s = value.parse().ok(),
            _ => {}
        }
    }
    let numbered = numbers.first().and_then(|&number| u8::try_from(number).ok());
    entry.protocol = protocol_number(name)
        .or(numbered.filter(|_| name.eq_ignore_ascii_case("unknown")))
        .ok_or_else(|| format!("it begins with {name:?}, which is no protocol"))?;
    entry.state = entry.state.filter(|_| entry.protocol == TCP);
    entry.timeout_s = entry.timeout_s.or(numbers.get(1).copied());
    entry.original = sides[0].tuple().ok_or("it lacks src= or dst=")?;
    // A line cut at the terminal's edge must not pass for NAT.
    let has_its_ports = |reply: &Tuple| (reply.destination_port == 0) == (sides[0].ports.0 == 0);
    entry.reply = sides[1].tuple().filter(has_its_ports).unwrap_or(entry.original.reversed());
    Ok(entry)
}

#[derive(Clone, Copy, Default)]
struct Side {
    source: Option<std::net::IpAddr>,
    destination: Option<std::net::IpAddr>,
    ports: (u16, u16),
}

impl Side {
    fn tuple(self) -> Option<Tuple> {
        let (source, destination) = self.source.zip(self.destination)?;
        Some(Tuple {
            source,
            destination,
            source_port: self.ports.0,
            destination_port: self.ports.1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tool_gives_the_same_entry() {
        let tuples = "src=10.0.0.1 dst=10.0.0.9 sport=40000 dport=80 \
                      src=10.0.0.9 dst=192.0.2.1 sport=80 dport=1025";
        let listed =
            entry(&format!("tcp  6 117 TIME_WAIT {tuples} [ASSURED] mark=0 zone=7 use=1")).unwrap();
        assert_eq!((listed.zone, listed.timeout_s, listed.assured), (7, Some(117), true));
        assert_eq!(
            (listed.state, listed.reply.destination_port),
            (Some(TcpState::TIME_WAIT), 1025)
        );
        let proc = format!("ipv4  2 tcp  6 117 TIME_WAIT {tuples} [ASSURED] mark=0 zone=7 use=2");
        let ovs = "tcp,orig=(src=10.0.0.1,dst=10.0.0.9,sport=40000,dport=80),\
            reply=(src=10.0.0.9,dst=192.0.2.1,sport=80,dport=1025),id=31,zone=7,\
            status=SEEN_REPLY|ASSURED|CONFIRMED,timeout=117,protoinfo=(state=TIME_WAIT)";
        for line in [&proc, ovs, &proc.to_uppercase()] {
            assert_eq!(entry(line), Ok(listed), "{line}");
        }
    }

    #[test]
    fn protocols_without_ports_are_read() {
        let ping = entry(
            "icmpv6 58 29 src=fd00::1 dst=fd00::2 type=128 code=0 id=9 [UNREPLIED] \
             src=fd00::2 dst=fd00::1 type=129 code=0 id=9 mark=0 use=1",
        );
        assert_eq!(ping.map(|ping| (ping.protocol, ping.replied)), Ok((58, false)));
        let vrrp = entry("unknown 112 599 src=10.0.0.1 dst=224.0.0.18 src=224.0.0.18 dst=10.0.0.1");
        assert_eq!(vrrp.unwrap().protocol, 112);
    }

    #[test]
    fn a_bad_value_is_named() {
        let error = entry("udp 17 29 src=10.0.0.1 dst=10.0.0.9 sport=70000 dport=53").unwrap_err();
        assert!(error.contains("sport=70000"), "{error}");
    }
}
