<model name="fin:model" xmlns="http://www.alfresco.org/model/dictionary/1.0">
  <namespaces><namespace uri="urn:finance" prefix="fin"/></namespaces>
  <types>
    <type name="fin:invoice">
      <parent>cm:content</parent>
      <properties><property name="fin:year"><type>d:int</type></property></properties>
    </type>
  </types>
</model>
