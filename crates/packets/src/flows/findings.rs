//! The verdicts that one capture allows.

use dropsleuth_core::report::{Cause, Confidence, Delays, Finding, Place, Severity, Stage};
use dropsleuth_core::setting::{Change, Fix, Netns, Value, command};
use dropsleuth_core::text::{count, list, number};

use super::totals::{Example, Symptom, Totals};
use crate::analysis::Source;
use crate::summary::seconds;

/// The most that IP, TCP and tunnels add to a segment's data.
const HEADERS: u32 = 200;

/// The stretch of a sender's path on which packets went missing.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Before,
    After,
}

struct Writer<'a> {
    source: &'a Source,
    totals: &'a Totals,
}

pub fn findings(totals: &Totals, source: &Source) -> Vec<Finding> {
    let writer = Writer { source, totals };
    let all = [
        writer.lost_before(),
        writer.lost_after(),
        writer.acks_lost(),
        writer.syn_acks_lost(),
        writer.syns_lost(),
        writer.handshakes_unfinished(),
        writer.black_hole(),
        writer.holes(),
        writer.zero_window(),
    ];
    all.into_iter().flatten().collect()
}

/// What looks like loss in this capture, and is none.
pub fn notes(totals: &Totals, source: &Source) -> impl Iterator<Item = String> {
    let copies = format!(
        "{}: left out {} that it holds a second time, as from a mirror port or `-i any`.",
        source.file,
        count(totals.copies, "TCP packet")
    );
    let refused = format!(
        "{}: a reset or ICMP refused {}. That is an answer, not loss: nothing listens on the \
         port, or a firewall rejects it.",
        source.file,
        count(totals.refused, "connection")
    );
    [(totals.copies, copies), (totals.refused, refused)]
        .into_iter()
        .filter_map(|(times, text)| (times > 0).then_some(text))
}

/// What a capture at one end of a compared path shows of loss beyond that end.
/// `enters` tells whether a flow enters the compared stretch here.
pub fn outside_findings(
    totals: &Totals,
    source: &Source,
    enters: impl Fn(&crate::decode::Flow) -> Option<bool>,
) -> Vec<Finding> {
    let writer = Writer { source, totals };
    let entering = |symptom: &Symptom| symptom.worst.as_ref().and_then(|worst| enters(&worst.flow));
    let wanted = |symptom, here, finding: Option<Finding>| {
        finding.filter(|_| entering(symptom) == Some(here))
    };
    let all = [
        wanted(&totals.lost_before, true, writer.lost_before()),
        wanted(&totals.syn_acks_lost, true, writer.syn_acks_lost()),
        wanted(&totals.lost_after, false, writer.lost_after()),
        wanted(&totals.syns_lost, false, writer.syns_lost()),
        wanted(&totals.black_hole, false, writer.black_hole()),
    ];
    all.into_iter().flatten().collect()
}

impl Writer<'_> {
    fn start<'s>(&self, symptom: &'s Symptom, side: Side) -> Option<(Finding, &'s Example)> {
        let worst = symptom.worst.as_ref()?;
        let (sender, receiver) =
            (worst.flow.source().to_string(), worst.flow.destination().to_string());
        let here = &self.source.name;
        let (from, to) = if side == Side::Before { (&sender, here) } else { (here, &receiver) };
        let place = Place { from: Some(from.clone()), to: Some(to.clone()), ..Place::default() };
        let mut finding =
            Finding::new(Cause::PATH_LOSS, Confidence::Likely, Some(symptom.packets), place);
        finding.path = [&sender, here, &receiver].map(Stage::passed).into();
        finding.path.insert(if side == Side::Before { 1 } else { 2 }, Stage::losing("lost"));
        if symptom.senders > 1 {
            finding.note(format!(
                "{} show this; the place is that of the worst.",
                count(symptom.senders, "flow")
            ));
        }
        Some((finding, worst))
    }

    fn cite(&self, finding: &mut Finding, worst: &Example, text: String) {
        finding
            .cite(format!("{}: {text}, from frame {}", worst.flow, worst.frame), &self.source.file);
        if worst.troubles.stalls > 0 {
            let text = format!(
                "it stalled {} at the retransmission timer, for {:.2} s in all",
                count(worst.troubles.stalls, "time"),
                worst.troubles.stalled_s
            );
            finding.cite(text, &self.source.file);
        }
    }

    fn narrow_down(&self, finding: &mut Finding, towards: std::net::IpAddr) {
        finding.next_step(
            format!("Capture here and nearer {towards} at the same time, and compare the two."),
            command!("dropsleuth pcap {} OTHER.pcap", self.source.file),
        );
    }

    fn lost_before(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.lost_before, Side::Before)?;
        finding.summary = format!(
            "{} went missing before the capture point, on the sender's side of it (upstream).",
            count(self.totals.lost_before.packets, "TCP segment")
        );
        let text = format!("{} skipped and sent again later", count(worst.packets, "segment"));
        self.cite(&mut finding, worst, text);
        self.narrow_down(&mut finding, worst.flow.source());
        Some(finding)
    }

    fn lost_after(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.lost_after, Side::After)?;
        let lost = self.totals.lost_after.packets;
        finding.out_of = Some(self.totals.segments.max(lost));
        finding.summary = format!(
            "{} passed the capture point and had to be sent again: the loss is after it, on the \
             receiver's side (downstream).",
            count(lost, "TCP segment")
        );
        let troubles = &worst.troubles;
        let text = format!(
            "{} ({} fast, {} at the timer, {} as tail probes)",
            count(troubles.fast + troubles.timeout + troubles.tail_probe, "retransmission"),
            number(troubles.fast),
            number(troubles.timeout),
            number(troubles.tail_probe)
        );
        self.cite(&mut finding, worst, text);
        if !worst.peer_seen {
            finding.confidence = Confidence::Possible;
            finding.note("The capture holds no acknowledgements; it may be they that were lost.");
        }
        self.narrow_down(&mut finding, worst.flow.destination());
        Some(finding)
    }

    /// For packets that travel against the example's flow and die on its sender's side.
    fn on_the_way_back<'s>(&self, symptom: &'s Symptom) -> Option<(Finding, &'s Example)> {
        let (mut finding, worst) = self.start(symptom, Side::Before)?;
        finding.path.reverse();
        std::mem::swap(&mut finding.place.from, &mut finding.place.to);
        Some((finding, worst))
    }

    fn acks_lost(&self) -> Option<Finding> {
        let (mut finding, worst) = self.on_the_way_back(&self.totals.acks_lost)?;
        finding.summary = format!(
            "{} passed the capture point and did not reach the sender, which timed out.",
            count(self.totals.acks_lost.packets, "acknowledgement")
        );
        let text = format!("{} of acknowledged data", count(worst.packets, "repeat"));
        self.cite(&mut finding, worst, text);
        self.narrow_down(&mut finding, worst.flow.source());
        Some(finding)
    }

    fn syn_acks_lost(&self) -> Option<Finding> {
        let (mut finding, worst) = self.on_the_way_back(&self.totals.syn_acks_lost)?;
        finding.summary = format!(
            "SYN and SYN-ACK were both resent in {}: the server answers, and its SYN-ACK dies on \
             its way back to the client.",
            count(self.totals.syn_acks_lost.senders, "handshake")
        );
        let text = format!("the SYN came again {}, after a SYN-ACK had left", after(worst));
        self.cite(&mut finding, worst, text);
        finding.next_step(
            "Check each stateful firewall or NAT on the way back for a full connection table \
             (conntrack-table-full), and for a return route that differs.",
            command!("dropsleuth conntrack show"),
        );
        Some(finding)
    }

    fn syns_lost(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.syns_lost, Side::After)?;
        finding.summary = format!(
            "{} passed the capture point and got no answer: a firewall, a full connection table \
             or a full listen queue beyond it, or a server that is down.",
            count(self.totals.syns_lost.packets, "SYN")
        );
        if worst.troubles.handshake > 0 {
            self.cite(&mut finding, worst, format!("the SYN was sent again {}", after(worst)));
        } else {
            self.cite(&mut finding, worst, "no answer within a second or more".to_owned());
            finding.confidence = Confidence::Possible;
            finding.note("The SYN was not sent again; its answer may have gone another way.");
        }
        self.on_the_server(&mut finding, worst.flow.destination());
        Some(finding)
    }

    fn handshakes_unfinished(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.handshakes_unfinished, Side::After)?;
        (finding.confidence, finding.path) = (Confidence::Possible, Vec::new());
        finding.summary = format!(
            "The server repeated {} with no new SYN: the client's ACK was lost or met a full \
             listen queue, or the client never meant to connect.",
            count(self.totals.handshakes_unfinished.packets, "SYN-ACK")
        );
        self.cite(&mut finding, worst, format!("the SYN-ACK was sent again {}", after(worst)));
        self.on_the_server(&mut finding, worst.flow.source());
        Some(finding)
    }

    fn holes(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.holes, Side::After)?;
        finding.place.from = Some(worst.flow.source().to_string());
        (finding.at_least, finding.path) = (true, Vec::new());
        finding.summary = format!(
            "Duplicate ACKs or SACK blocks show {} in the data that reached the receiver, each of \
             one segment or more.",
            count(self.totals.holes.packets, "hole")
        );
        let text = format!("the receiver reported {}", count(worst.packets, "hole"));
        self.cite(&mut finding, worst, text);
        finding.note(
            "The capture lacks one of their transmissions, so it cannot tell on which side of it \
             they were lost, nor rule out that they were overtaken by far.",
        );
        self.narrow_down(&mut finding, worst.flow.source());
        Some(finding)
    }

    fn zero_window(&self) -> Option<Finding> {
        let symptom = &self.totals.zero_window;
        let (mut finding, worst) = self.start(symptom, Side::After)?;
        let mut lengths = self.totals.closures.clone();
        lengths.sort_unstable();
        let at = |percent: usize| lengths[(lengths.len() * percent).div_ceil(100) - 1] as f64 / 1e6;
        finding.delay_ms = Some(Delays { p50: at(50), p99: at(99), max: at(100) });
        (finding.cause, finding.severity) = (Cause::TCP_ZERO_WINDOW, Severity::Risk);
        (finding.confidence, finding.packets, finding.path) =
            (Confidence::Confirmed, None, Vec::new());
        finding.place.from = Some(worst.flow.source().to_string());
        finding.summary = format!(
            "A receiver's window was zero for {:.3} s in all, and {:.3} s at a stretch: its \
             program did not read, so the sender had to wait. That loses no packet.",
            symptom.packets as f64 / 1e9,
            at(100) / 1e3
        );
        let text = format!("the window was closed for {:.3} s", worst.packets as f64 / 1e9);
        self.cite(&mut finding, worst, text);
        let (receiver, port) = (worst.flow.destination(), worst.flow.destination_port);
        finding.next_step(
            format!("Find the program that reads slowly, by its Recv-Q; run this on {receiver}."),
            command!("ss -tmnp sport = {}", format!(":{port}")),
        );
        Some(finding)
    }

    fn on_the_server(&self, finding: &mut Finding, server: std::net::IpAddr) {
        let text = format!("See whether {server} drops them itself; run this there.");
        finding.next_step(text, command!("dropsleuth diagnose"));
    }

    fn black_hole(&self) -> Option<Finding> {
        let (mut finding, worst) = self.start(&self.totals.black_hole, Side::After)?;
        let (large, small) = worst.sizes;
        finding.cause = Cause::MTU_EXCEEDED;
        let reported =
            self.totals.reported_mtu.filter(|(mtu, _)| u32::from(large) + HEADERS > *mtu);
        let is_shown = worst.peer_alive || reported.is_some();
        finding.summary = format!(
            "Segments of {} bytes are resent and never acknowledged, while smaller packets got \
             through: a path MTU black hole beyond the capture point{}.",
            number(large.into()),
            if is_shown { "" } else { ", or a path that went down" }
        );
        let largest = match small {
            0 | 1 => "only the handshake was acknowledged".to_owned(),
            _ => format!("the largest acknowledged held {} bytes", number(small.into())),
        };
        let text = format!("{} lost; {largest}", count(worst.packets, "large segment"));
        self.cite(&mut finding, worst, text);
        if let Some((mtu, frame)) = reported {
            finding
                .cite(format!("frame {frame} is ICMP naming an MTU of {mtu}"), &self.source.file);
        }
        let (sender, netns) = (worst.flow.source(), Netns::given(self.source.netns.as_deref()));
        if is_shown {
            let probing = ("net.ipv4.tcp_mtu_probing".to_owned(), Value::Number(1));
            finding.remedy(
                format!(
                    "Lower the MTU of {sender} to the path's, or let ICMP \"too big\" messages reach \
                     it. Until then it can probe for the size itself, at the cost of a stall per \
                     flow; run this there."
                ),
                Fix { netns: netns.clone(), change: Change::Sysctls(vec![probing]) },
            );
        } else {
            finding.confidence = Confidence::Possible;
            finding.note("Nothing came back afterwards, which would tell the two apart.");
        }
        finding.next_step(
            format!("Find the hop with the smaller MTU, from {sender}."),
            netns.run(command!("tracepath -n {}", worst.flow.destination())),
        );
        Some(finding)
    }
}

fn after(worst: &Example) -> String {
    let times = worst.handshake_times.iter().map(|&time| format!("{:.1}", seconds(time)));
    if times.len() == 0 { "later".to_owned() } else { format!("at {} s", list(times, 6)) }
}
