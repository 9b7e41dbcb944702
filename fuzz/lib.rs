//! What the fuzz targets share.

use dropsleuth_core::model::Recording;
use dropsleuth_core::redact::Redactor;
use dropsleuth_core::{changes, diagnose_all, plan, timeline};

/// Does with recordings all that a command may, since what parses can still upset a rule.
pub fn judge(recordings: &[Recording]) {
    let report = diagnose_all(recordings);
    Redactor::default().copy(&report).expect("a report can be redacted");
    for recording in recordings {
        timeline::timeline(recording);
        changes::between(&recordings[0], recording);
        plan::export(&plan::plan(recording, &[], true));
    }
}
