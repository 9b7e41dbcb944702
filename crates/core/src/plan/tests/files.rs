//! Stored plans and journals, and what is exported.

use crate::plan::*;

const PLAN: &str = include_str!("plan-v1.json");
const JOURNAL: &str = include_str!("journal-v1.json");

fn refusal(from: &str, to: &str) -> String {
    assert!(PLAN.contains(from), "{from}");
    Plan::read(&PLAN.replacen(from, to, 1)).unwrap_err().to_string()
}

#[test]
fn files_of_version_1_open_and_survive_being_written_again() {
    let plan = Plan::read(PLAN).unwrap();
    assert_eq!(super::changes(&plan)[9], "rps-cpus of eth0 queue 0: none -> 1,64-65");
    assert_eq!((plan.steps.len(), plan.manual.len()), (20, 1));
    assert_eq!(Plan::read(&plan.to_text()).unwrap(), plan);

    let journal = Journal::read(JOURNAL).unwrap();
    assert_eq!(
        (journal.purpose, &journal.entries[0].old),
        (Purpose::Unconfirmed, &Value::Number(0))
    );
    assert_eq!(journal.entries[0].ifindex, Some(4));
    assert_eq!(Journal::read(&journal.to_text()).unwrap(), journal);
}

#[test]
fn a_plan_as_editors_save_it_is_the_same_plan() {
    let typed = PLAN.replace("\"new\": 1000", "\"new\": \" 1000\"").replace("\"off\"", "\"OFF\"");
    let saved = format!("\r\n{}", typed.replace('\n', "\r\n"));
    assert_eq!(Plan::read(&saved).unwrap(), Plan::read(PLAN).unwrap());
}

#[test]
fn an_edit_that_is_not_a_known_typed_setting_is_refused_with_its_line() {
    let cases = [
        ("\"tap0\"", "\"../../x\"", "line 15: in the step that ends here, \"../../x\" is no valid"),
        (
            "net.core.rmem_max",
            "kernel.core_pattern",
            "line 16: in the step that ends here, \"kernel",
        ),
        ("net.core.rmem_max", "net.core.rmem_mx", "the closest is \"net.core.rmem_max\""),
        ("\"new\": 1000", "\"new\": \"1; reboot\"", "\"new\" must be a whole number from 1"),
        ("\"new\": 1000", "\"new\": -1", "\"new\" must be a whole number"),
        ("\"new\": 1000", "\"new\": 1000, \"run\": \"x\"", "line 11: unknown field `run`"),
        ("\"new\": 1000", "\"new\": 1000, \"cpu\": 1", "txqueuelen takes no \"cpu\""),
        ("\"old\": 100,", "", "\"old\" is missing"),
        ("\"old\": 212992", "\"netns\": \"blue\", \"old\": 212992", "belongs to the whole host"),
        ("\"new\": \"2\"", "\"new\": \"none\"", "must be a list of CPUs"),
        ("\"tid\": 52", "\"tid\": 0", "0 is no valid \"tid\""),
        ("\"web-3\"", "\"--help\"", "is no valid \"domain\""),
        ("\"performance\"", "\"../x\"", "must be one word"),
        ("\"tx-ring\"", "\"rx-ring\"", "two steps set the rx-ring of eth0"),
        ("_plan\": 1", "_plan\": 2, \"more\": 1", "format version 2"),
        ("dropsleuth_plan", "dropsleuth_journal", "not a plan"),
        ("{", "// mine\n{", "begins with {\"dropsleuth_plan\": 1"),
    ];
    for (from, to, expected) in cases {
        let refusal = refusal(from, to);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn every_step_is_exported_or_said_to_be_left_out() {
    let export = export(&Plan::read(PLAN).unwrap());
    let [sysctls, rules, domain] = &export.files[..] else { panic!("{export:?}") };
    assert!(sysctls.text.ends_with("\nnet.core.rmem_max = 4194304\n"));
    for action in [
        r#"NAME=="eth0", ATTR{queues/rx-0/rps_cpus}="3,0,2""#,
        r#"KERNEL=="tap0", ATTR{tx_queue_len}="1000""#,
        r#"RUN+="/sbin/ethtool -K eth0 gro off""#,
        r#"KERNEL=="cpu2", ATTR{cpufreq/scaling_governor}="performance""#,
    ] {
        assert!(rules.text.contains(action), "{}", rules.text);
    }
    assert_eq!(
        domain.text,
        "<cputune>\n  <emulatorpin cpuset='3'/>\n  <vcpupin vcpu='0' cpuset='4'/>\n</cputune>\n"
    );
    assert_eq!(export.left_out.len(), 6);
}

#[test]
fn a_device_name_cannot_break_out_of_a_udev_rule() {
    let plan = Plan::read(&PLAN.replace("\"tap0\"", r#""a\",RUN+=\"b""#)).unwrap();
    assert!(export(&plan).files.iter().all(|file| !file.text.contains("RUN+=\"b")));
}
