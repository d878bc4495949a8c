---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: uptimechecks.example.com
spec:
  group: example.com
  names:
    kind: UptimeCheck
    plural: uptimechecks
    singular: uptimecheck
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.up
      name: Up
      type: boolean
    name: v1
    schema:
      openAPIV3Schema:
        description: Auto-generated derived type for CheckSpec via `CustomResource`
        properties:
          spec:
            description: A URL that is checked from outside the cluster.
            properties:
              url:
                type: string
            required:
            - url
            type: object
          status:
            nullable: true
            properties:
              conditions:
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      maxItems: 0
                      minItems: 1
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
              id:
                description: The provider's name for the check.
                nullable: true
                type: string
              owner:
                description: >-
                  The UID of the object that it was made for. A restore from a backup gives the
                  object another.
                nullable: true
                type: string
              up:
                nullable: true
                type: boolean
            type: object
        required:
        - spec
        title: UptimeCheck
        type: object
    served: true
    storage: true
    subresources:
      status: {}
