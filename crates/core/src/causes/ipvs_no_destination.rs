//! A virtual service of IPVS had no real server to choose.

use super::prelude::*;
use super::shared::logged;

rule! {
    IPVS_NO_DESTINATION = "ipvs-no-destination",
    title: "virtual service without a server",
    log_lines: &[MESSAGE],
}

const DOC: &str = "\
IPVS refuses a new connection when every real server of its virtual service is missing, \
overloaded or of weight 0. In Kubernetes, that is a Service without ready endpoints.

It is read from the kernel's `no destination available` in text, not on a live host. The message \
is rate-limited, so it does not count packets.

Bring a real server back, or remove the service and what still calls it.";

const MESSAGE: &str = "no destination available";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    // `IPVS: rr: TCP 192.0.2.1:80 - no destination available`; old kernels name no service.
    let service = |text: &'a str| {
        let named = text.split_once("IPVS: ")?.1.split_once(" - ");
        Some(named.and_then(|(start, _)| start.rsplit(": ").next()))
    };
    let services = logged::by_subject(view, &[MESSAGE], service);
    let lines: Vec<_> = services.values().flatten().copied().collect();
    if lines.is_empty() {
        return;
    }
    let finding = logged::open(view, ledger, RULE.cause, None, &lines);
    finding.summary = format!(
        "IPVS refused new connections, because it had no usable real server for {}.",
        list(services.keys().map(|name| name.unwrap_or("a virtual service")), 6)
    );
    finding.remedy(
        "Give each service a real server with a weight above 0: mend its health check, or in Kubernetes make a pod of the Service ready.",
        None,
    );
    finding.next_step("See the real servers and their weights.", command!("ipvsadm -Ln"));
}

#[cfg(test)]
fn cases() -> Cases {
    const LINE: &str = "IPVS: rr: TCP 192.0.2.1:80 - no destination available";
    Cases {
        fire: vec![
            (Scene::pasted().log(LINE), None),
            (Scene::pasted().log("IPVS: WRR: no destination available"), None),
        ],
        near_miss: vec![
            Scene::counters().log(LINE),
            Scene::pasted().log("mail: no destination available"),
        ],
    }
}
