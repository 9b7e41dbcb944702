//! Real faults in throw-away namespaces, with ground truth from sender and receiver.
