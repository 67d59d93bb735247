apiVersion: v2
name: report
description: A Job that leaves a file in its task's results.
version: 0.1.0
