//! Drops that nobody missed are in no incident and no metric, in whichever tick they fall.

use dropsleuth_core::model::{Content, ETHERTYPE_IPV6, IP_PROTOCOL_TCP};
use dropsleuth_core::report::Cause;
use dropsleuth_core::report::Severity;

use super::*;

impl Rig {
    /// Past the minutes in which drops that may be intended are taken as usual.
    fn settled() -> Self {
        let mut rig = Rig::new();
        for name in ["UdpInDatagrams", "IpForwDatagrams", "Ip6InNoRoutes"] {
            rig.host.namespaces[0].protocols.set(name, 0);
        }
        (0..15).for_each(|_| rig.tick_after(60));
        rig
    }

    fn count(&mut self, name: &'static str, by: u64) {
        raise(&mut self.host.namespaces[0].protocols, name, by);
    }

    fn late_answers(&mut self, packets: u64) {
        self.no_listener(packets);
        self.host.drops.last_mut().unwrap().site.content = Some(Content::Answer);
    }

    fn unrouted_syns(&mut self, packets: u64, repeated: bool) {
        self.count("Ip6InNoRoutes", packets);
        self.trace_no_listener(0, packets, 0);
        let site = &mut self.host.drops.last_mut().unwrap().site;
        *site = DropSite {
            reason: Some("IP_INNOROUTES".into()),
            function: "ip6_pkt_drop".into(),
            ethertype: ETHERTYPE_IPV6,
            ip_protocol: Some(IP_PROTOCOL_TCP),
            port: None,
            content: Some(Content::Opening),
            repeated,
            ..site.clone()
        };
    }

    /// The incidents, and so the notifications; and what the metrics have of the cause.
    fn alarms(&mut self, cause: Cause) -> (usize, u64) {
        self.ticks(10);
        let page = lock(&self.agent.as_ref().unwrap().live.metrics).render(None);
        let series = format!("dropsleuth_lost_packets_total{{cause=\"{cause}\"}} ");
        let lost = page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok());
        (self.history().incidents.len(), lost.unwrap())
    }
}

#[test]
fn late_answers_raise_no_alarm_and_hide_no_closed_service() {
    let mut rig = Rig::settled();
    rig.count("UdpInDatagrams", 300);
    rig.ticks(2);
    rig.late_answers(300);
    assert_eq!(rig.alarms(Cause::UDP_NO_LISTENER), (0, 0));
    assert_eq!(rig.history().report.findings[0].severity, Severity::Harmless);

    rig.count("UdpInDatagrams", 300);
    rig.late_answers(300);
    rig.no_listener(200);
    assert_eq!(rig.alarms(Cause::UDP_NO_LISTENER), (1, 200));
}

#[test]
fn answers_that_all_come_late_are_loss() {
    let mut rig = Rig::settled();
    rig.late_answers(300);
    assert_eq!(rig.alarms(Cause::UDP_NO_LISTENER), (1, 300));
}

#[test]
fn ipv6_attempts_raise_an_alarm_only_if_ipv4_does_not_follow() {
    for (over_ipv4, alarms) in [(400, (0, 0)), (0, (1, 80))] {
        let mut rig = Rig::settled();
        for repeated in [false, true] {
            rig.unrouted_syns(40, repeated);
            rig.ticks(1);
        }
        rig.count("IpForwDatagrams", over_ipv4);
        assert_eq!(rig.alarms(Cause::NO_ROUTE), alarms);
    }
}
