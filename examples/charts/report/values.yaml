upTo: 5
