//! The report's JSON Schema.

use std::sync::LazyLock;

use boon::{Compiler, SchemaIndex, Schemas};
use serde_json::Value;

static SCHEMA: LazyLock<(Schemas, SchemaIndex)> = LazyLock::new(|| {
    let mut schema =
        serde_json::from_str(include_str!("../../../../docs/report.schema.json")).unwrap();
    close(&mut schema);
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler.add_resource("urn:report", schema).unwrap();
    let index = compiler.compile("urn:report", &mut schemas).unwrap();
    (schemas, index)
});

/// Readers must allow for later keys, but this build must print none that the schema lacks.
fn close(schema: &mut Value) {
    let Some(keys) = schema.as_object_mut() else { return };
    keys.values_mut().for_each(close);
    if keys.contains_key("properties") {
        keys.entry("additionalProperties").or_insert(false.into());
    }
}

pub fn check(report: &Value) -> Result<(), String> {
    SCHEMA.0.validate(report, SCHEMA.1).map_err(|error| format!("{error:#}"))
}
